// The card of one item, and the dialog that shows it enlarged.
const WIDE_ASPECT_RATIO = 3;
const viewer = getElement("viewer");
let viewerItems = [], viewerIndex = 0;

function createLayers(item) {
  const layers = createElement("button", { className: "layers", ariaLabel: `Enlarge ${item.name}` }, !item.thumbnail && "no picture");
  layers.style.setProperty("--aspect-ratio", item.aspect_ratio ?? 1);
  if (item.thumbnail) layers.append(createElement("img", { src: item.thumbnail, alt: "", className: "thumbnail" }));
  if (item.heat_map) layers.append(createElement("img", { src: item.heat_map, alt: "", className: "heat-map" }));
  if (item.outline) {
    layers.insertAdjacentHTML("beforeend", '<svg viewBox="-0.5 -0.5 256 256" preserveAspectRatio="none"><path/></svg>');
    layers.querySelector("path").setAttribute("d", item.outline);
  }
  return layers;
}

function createMarkControl(item) {
  if (!item.file) return createElement("small", {}, `Cannot be marked: ${item.unmarkable_reason}.`);
  const checkbox = createElement("input", { type: "checkbox", onchange: () => setMarks([item], checkbox.checked) });
  return createElement("label", {}, checkbox, ` Mark as ${getCorrectedLabel(item)}`);
}

function createCard(item, index, siblings) {
  const layers = createLayers(item);
  if (siblings) layers.onclick = () => openViewer(siblings, index);
  const details = [item.label, item.split !== initialSplit && item.split, item.time && formatTime(item.time)];
  // A grid card has no room for the directories that most paths share.
  const name = siblings && item.time ? item.name.split("/").slice(-2).join("/") : item.name;
  const caption = createElement(
    "figcaption", {},
    createElement("b", {}, item.outcome),
    item.score !== null && ` ${item.score.toFixed(3)}${siblings ? "" : ` (threshold ${item.threshold.toFixed(3)})`}`,
    createElement("div", {}, details.filter(Boolean).join(" · ")),
    createElement("small", { className: "name", title: item.name }, name),
    item.suspicion && createElement("small", { className: "warnings" }, item.suspicion),
    item.warnings && createElement("small", { className: "warnings", title: item.warnings }, item.warnings),
    createMarkControl(item),
  );
  const card = createElement("figure", { className: "card" }, layers, caption);
  card.classList.toggle("wide", item.aspect_ratio > WIDE_ASPECT_RATIO);
  Object.assign(card.dataset, { index: item.index, outcome: item.outcome });
  return card;
}

function openViewer(siblings, index) {
  if (!siblings[index]) return;
  [viewerItems, viewerIndex] = [siblings, index];
  const item = siblings[index];
  getElement("viewer-card").replaceChildren(createCard(item));
  const href = `file://${(item.file ?? "").split("/").map(encodeURIComponent).join("/")}`;
  Object.assign(getElement("original"), { href, hidden: !item.file || location.protocol !== "file:" });
  showMarks();
  if (!viewer.open) viewer.showModal();
}

function showHeatMaps(checked) {
  getElement("show-heat-map").checked = getElement("viewer-heat-map").checked = checked;
}

const viewerActions = {
  arrowleft: () => openViewer(viewerItems, viewerIndex - 1),
  arrowright: () => openViewer(viewerItems, viewerIndex + 1),
  h: () => showHeatMaps(!getElement("show-heat-map").checked),
  m: () => setMarks([viewerItems[viewerIndex]], !isMarked(viewerItems[viewerIndex])),
};
document.onkeydown = event => {
  if (viewer.open && !event.ctrlKey && !event.metaKey && !event.altKey) viewerActions[event.key.toLowerCase()]?.();
};
viewer.closedBy = "any";
getElement("previous-image").onclick = viewerActions.arrowleft;
getElement("next-image").onclick = viewerActions.arrowright;
getElement("close-viewer").onclick = () => viewer.close();
getElement("show-heat-map").onchange = getElement("viewer-heat-map").onchange = event => showHeatMaps(event.target.checked);
