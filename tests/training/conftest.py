import pytest
from accelerate.state import AcceleratorState

from diffusers_provenance.quickstart.synthetic_images import write_synthetic_images

from ..helpers.images import create_photo
from ..helpers.latent_models import create_stock_pipeline


@pytest.fixture(scope="package")
def image_directory(tmp_path_factory):
    """Fewer images than the other packages use, since every run checks the watermark of each one."""
    write_synthetic_images(directory := tmp_path_factory.mktemp("few-images"), 6)
    return directory


@pytest.fixture(scope="package")
def sdxl_options(tmp_path_factory):
    """The options of a short unmarked run of a tiny SDXL, on captioned images of three aspect ratios."""
    directory, rows = tmp_path_factory.mktemp("sdxl"), ["file_name,concept,text"]
    create_stock_pipeline("sdxl").save_pretrained(directory / "base")
    (directory / "data").mkdir()
    for index, (width, height) in enumerate([(40, 40), (96, 44), (96, 44), (30, 50)]):
        create_photo(index, (64, 64)).resize((width, height)).save(directory / "data" / f"{index}.png")
        rows.append(f"{index}.png,{['ana', 'bo'][index % 2]},{'abcd'[index]} disc")
    (directory / "data" / "metadata.csv").write_text("\n".join(rows))
    options = {"pretrained_model_name_or_path": directory / "base", "train_data_dir": directory / "data"}
    return options | {"resolution": 32, "unmarked": True, "random_flip": True, "max_train_steps": 3}


@pytest.fixture(autouse=True)
def reset_accelerator_state():
    """Accelerate fixes the precision once for each process."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
