// Returns a description of each text on the page that is tiny, clipped, off the screen or broken inside a word.
() => {
  const faults = [], screenWidth = document.documentElement.clientWidth;
  if (document.documentElement.scrollWidth > screenWidth) faults.push("the page scrolls horizontally");
  for (const root of document.querySelectorAll(".page")) {
    const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
    while (walker.nextNode()) {
      const node = walker.currentNode, parent = node.parentElement, range = new Range();
      // A label on an image ends in an ellipsis, and the list below it has the full name.
      if (!parent.checkVisibility() || parent.matches(".label bdi")) continue;
      for (const {0: word, index} of node.data.matchAll(/[\p{L}\d]+/gu)) {
        range.setStart(node, index);
        range.setEnd(node, index + word.length);
        const box = range.getBoundingClientRect();
        if (parseFloat(getComputedStyle(parent).fontSize) < 13) faults.push(`tiny: ${word}`);
        if (word.length < 20 && range.getClientRects().length > 1 && !parent.matches("code")) faults.push(`broken: ${word}`);
        if (box.left < 0 || box.right > screenWidth) faults.push(`off the screen: ${word}`);
        for (let element = parent; element !== document.body; element = element.parentElement) {
          const clip = element.getBoundingClientRect();
          const isOutside = box.left < clip.left - 1 || box.right > clip.right + 1 || box.bottom > clip.bottom + 2;
          if (isOutside && getComputedStyle(element).overflow !== "visible") faults.push(`clipped: ${word}`);
        }
      }
    }
  }
  const numbers = [...document.querySelectorAll(".label .number")];
  const labels = [...document.querySelectorAll(".label")].map((label) => label.getBoundingClientRect());
  numbers.forEach((number, index) => {
    const a = number.getBoundingClientRect();
    const overlaps = (b) => a.left < b.right - 1 && b.left < a.right - 1 && a.top < b.bottom - 1 && b.top < a.bottom - 1;
    if (labels.some((b, other) => other !== index && overlaps(b))) faults.push(`covered: label ${number.textContent}`);
  });
  return faults;
}
