// A mark is a file and its corrected label. It is stored with the item's score, so that it survives a reload, but
// does not apply to another image or model that later has the same path.
const STORAGE_KEY = `distill-ad marks ${location.pathname}`;
const getMarkKey = item => `${item.score} ${item.file}`;
const markedKeys = new Set(accessStorage(storage => JSON.parse(storage.getItem(STORAGE_KEY))));
const isMarked = item => Boolean(item.file) && markedKeys.has(getMarkKey(item));
const getCorrectedLabel = item => (item.verdict === "good" ? "bad" : "good");

function accessStorage(operation) {
  try {
    return operation(localStorage);
  } catch {
    return null; // storage is disabled or full, so marks last until the page is closed
  }
}

function setMarks(changedItems, marked) {
  for (const item of changedItems.filter(item => item.file)) {
    if (marked) markedKeys.add(getMarkKey(item));
    else markedKeys.delete(getMarkKey(item));
  }
  accessStorage(storage => storage.setItem(STORAGE_KEY, JSON.stringify([...markedKeys])));
  showMarks();
}

// A manifest may list a file once, so the latest of its items decides.
const getCorrections = () => new Map(items.filter(isMarked).map(item => [item.file, getCorrectedLabel(item)]));

function showMarks() {
  for (const card of document.querySelectorAll(".card:has(input)")) {
    card.querySelector("input").checked = card.classList.toggle("marked", isMarked(items[card.dataset.index]));
  }
  const count = getCorrections().size;
  Object.assign(getElement("download"), { textContent: `Download corrections (${formatCount(count)})`, disabled: !count });
  getElement("clear-marks").disabled = !count;
  getElement("test-warning").hidden = !items.some(item => item.split === "test" && isMarked(item));
}

function downloadManifest() {
  // Paths are absolute, so no cell starts like a spreadsheet formula.
  const rows = [...getCorrections()].map(([file, label]) => `"${file.replaceAll('"', '""')}",${label}\n`);
  const text = `path,label\n${rows.join("")}`;
  const byteOrderMark = /[^\0-\x7f]/.test(text) ? "\ufeff" : ""; // without it, Excel misreads UTF-8
  const href = URL.createObjectURL(new Blob([byteOrderMark, text], { type: "text/csv" }));
  createElement("a", { href, download: "corrections.csv" }).click();
}

getElement("download").onclick = downloadManifest;
getElement("clear-marks").onclick = () => confirm("Clear all marks?") && setMarks(items, false);
