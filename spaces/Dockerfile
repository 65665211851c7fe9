FROM python:3.15-slim

# A Space's container runs as uid 1000.
RUN useradd --create-home --uid 1000 user && install --directory --owner user /app
USER user
WORKDIR /app

# pip prefers this index's CPU builds of torch and torchaudio to PyPI's CUDA builds, which are gigabytes larger.
# Both must come from the same index.
ARG TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu
COPY --chown=user requirements.txt .
RUN python -m venv .venv && .venv/bin/pip install --no-cache-dir --extra-index-url "$TORCH_INDEX_URL" -r requirements.txt

COPY --chown=user . .
ENV GRADIO_SERVER_NAME=0.0.0.0 GRADIO_SERVER_PORT=7860
EXPOSE 7860
CMD [".venv/bin/python", "app.py"]
