// Lays out each of `pages` ({name, html, width, onPaper}) in a frame, and writes what is wrong with it into #faults.
const SLACK = 1; // Pixels that rounding may cost.

// The box of each line of text, cut down to about the height of its letters.
function lines(page) {
  const found = [], range = page.createRange(), walker = page.createTreeWalker(page.body, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const node = walker.currentNode, text = node.data.trim();
    if (!text) continue;
    range.setStart(node, node.data.indexOf(text));
    range.setEnd(node, node.data.indexOf(text) + text.length);
    for (const {left, right, top, bottom, width, height} of range.getClientRects()) {
      const trim = 0.15 * height;
      if (width) found.push({node, text: text.slice(0, 40), left, right, top: top + trim, bottom: bottom - trim});
    }
  }
  return found;
}

function layoutFaults(page, width) {
  const faults = new Set(), style = element => page.defaultView.getComputedStyle(element);
  const all = lines(page).sort((a, b) => a.top - b.top);
  if (!all.length) faults.add("empty");
  if (page.documentElement.scrollWidth > width) faults.add("scrolls sideways");
  all.forEach((line, at) => {
    if (line.left < -SLACK || line.right > width + SLACK) faults.add(`off the page: ${line.text}`);
    for (let box = line.node.parentElement; box !== page.body; box = box.parentElement) {
      const edge = box.getBoundingClientRect(), clips = style(box).overflow !== "visible";
      const isBeside = line.left < edge.left - SLACK || line.right > edge.right + SLACK;
      const isBeyond = line.top < edge.top - SLACK || line.bottom > edge.bottom + SLACK;
      if (clips && (isBeside || isBeyond)) faults.add(`clipped: ${line.text}`);
      if (box.matches("td, th") && isBeside) faults.add(`out of its cell: ${line.text}`);
    }
    for (let next = at + 1; next < all.length && all[next].top < line.bottom - SLACK; next++) {
      const other = all[next], shared = Math.min(line.right, other.right) - Math.max(line.left, other.left);
      if (other.node !== line.node && shared > SLACK) faults.add(`overlap: ${line.text} | ${other.text}`);
    }
  });
  // A number or a flag that is broken over two lines reads as two, and a name in a sliver of a column cannot be read.
  for (const [node, own] of Map.groupBy(all, line => line.node)) {
    const text = node.data.trim(), count = new Set(own.map(line => Math.round(line.top))).size;
    if (count > 1 && /^\S{1,10}$/.test(text)) faults.add(`broken word: ${text}`);
    else if (count > text.split(" ").length && text.length < 6 * count) faults.add(`squeezed: ${own[0].text}`);
  }
  return faults;
}

async function faultsOf({name, html, width, onPaper}) {
  const frame = document.body.appendChild(document.createElement("iframe")), requests = [];
  frame.style = `width:${width}px;height:800px;border:0`;
  const page = frame.contentDocument.open();
  // The report's policy blocks every request, and tells of each.
  page.addEventListener("securitypolicyviolation", event => requests.push(`request: ${event.blockedURI}`));
  page.write(onPaper ? html.replace("@media print", "@media all") : html);
  page.close();
  // Paper cannot be clicked on.
  const isFolded = onPaper && [...page.querySelectorAll("details .bar")].some(each => !each.checkVisibility());
  page.querySelectorAll("details").forEach(each => each.open = true);
  const faults = layoutFaults(page, width);
  if (isFolded) faults.add("folded away");
  await new Promise(done => setTimeout(done, 500));
  if (!page.querySelector(`meta[content^="default-src 'none'"]`)) faults.add("no policy against requests");
  if ([...page.images].some(image => !image.naturalWidth)) faults.add("broken image");
  return [name, [...faults, ...requests]];
}

Promise.all(pages.map(faultsOf)).then(found => {
  document.body.innerHTML = '<pre id="faults"></pre>';
  document.getElementById("faults").textContent = JSON.stringify(Object.fromEntries(found));
});
