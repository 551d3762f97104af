// Follows viewer.js on the served page: uploads files sequentially, and adds each response as it arrives.
const token = new URLSearchParams(location.search).get("token");
const OFFLINE_MESSAGE = "the server does not respond: is pneumo serve still running?";
const PENDING_MESSAGE = "not scored yet: this CSV was downloaded while the file was queued";
const UNREADABLE = 422;
const BUSY = 503;
const nameCounts = new Map();
let addedCount = 0;
let hasUnsavedResults = false;
let queue = Promise.resolve();
let controller = new AbortController();

function sendRequest(path, { headers, ...options } = {}) {
  // A server that was restarted with another model rejects this ID, so its results are never attributed to this page's model.
  headers = { ...headers, "X-Pneumo-Model": data.modelId };
  if (token) headers.Authorization = `Bearer ${token}`;
  return fetch(path, { ...options, headers, signal: controller.signal });
}

// Returns a row with its images. `final` means that the file is invalid, so a retry cannot succeed.
async function requestPrediction(file, parameters = {}) {
  if (file.size > data.maxBytes) return { error: data.tooLargeMessage, final: true };
  const body = new FormData();
  try {
    body.append("file", new Blob([await file.arrayBuffer()]), "upload"); // the file name is not sent
  } catch {
    return { error: "the browser cannot read it: it may have been moved or changed" };
  }
  for (let attempt = 1; ; attempt++) {
    const response = await sendRequest(`predict?${new URLSearchParams({ pictures: true, ...parameters })}`, { method: "POST", body });
    if (response.status !== BUSY || attempt === 30) return { ...(await response.json()), final: response.status === UNREADABLE };
    await new Promise((resume) => setTimeout(resume, 1000));
  }
}

requestImages = (item, finding) => requestPrediction(item.file, { size: data.viewerSize, ...(finding && { finding }) }).catch(() => ({ error: OFFLINE_MESSAGE }));

// Whether some files have no result yet, although they can still get one.
const isPartial = () => pendingItems.size > 0 || items.some((item) => item.retry);
const hasUnsavedWork = () => hasUnsavedResults || [...pendingItems].some((item) => !item.isDemonstration);

function resetFilters() {
  $("show").selectedIndex = 0;
  $("search").value = "";
}

function refreshPage() {
  $("download").disabled = !items.length;
  $("download").textContent = items.length && isPartial() ? "Download partial CSV" : "Download CSV";
  $("clear").disabled = !items.length && !pendingItems.size && !skippedCount;
  $("retry").hidden = !items.some((item) => item.retry);
  render();
}

async function refreshMessages() {
  const scored = items.filter(({ row }) => !row.error && !row.isDemonstration);
  const response = await sendRequest(`messages?scored=${scored.length}&ood=${scored.filter(({ row }) => row.unfamiliar).length}`);
  if (response.ok) showMessages(await response.json());
}

// Queues the item's file. Its response is added to the list, or replaces an earlier failure.
function enqueueItem(item) {
  const { signal } = controller;
  item.retry = null;
  pendingItems.add(item);
  resetFilters(); // or the result might be hidden
  queue = queue.then(async () => {
    if (signal.aborted) return;
    const { film, overlay, final, ...row } = await requestPrediction(item.file).catch(() => ({ error: OFFLINE_MESSAGE }));
    if (signal.aborted) return;
    pendingItems.delete(item);
    if (item.isInDirectory && row.error === data.skipRules.nonImageError) {
      skippedCount++;
      if (item.row) items.splice(items.indexOf(item), 1);
    } else {
      if (!item.row) items.push(item);
      item.row = { ...row, path: item.path, isDemonstration: item.isDemonstration && !row.error };
      item.images = film && { film, overlay };
      if (row.error && !final) item.retry = () => retry([item]);
      if (item.node) renderItem(item);
      hasUnsavedResults ||= !item.isDemonstration;
    }
    refreshPage();
    if (!pendingItems.size) await refreshMessages().catch(() => {});
  });
}

function retry(failed) {
  for (const item of failed) {
    enqueueItem(item);
    item.row.error = "queued for a retry";
    if (item.node) renderItem(item);
  }
  refreshPage();
}

// A browser does not expose the directory of a selected file, so a repeated name gets a number.
function makeUniqueName(name) {
  const nameCount = (nameCounts.get(name) ?? 0) + 1;
  nameCounts.set(name, nameCount);
  return nameCount === 1 ? name : makeUniqueName(`${name} (${nameCount})`);
}

function describeFile(file) {
  const changed = new Date(file.lastModified).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });
  return `${formatCount(Math.ceil(file.size / 1000))} kB, changed ${changed}`;
}

// Each upload has a file and a path, and optionally isInDirectory or isDemonstration.
function addUploads(uploads) {
  uploads.forEach((upload, position) => {
    const item = { ...upload, path: makeUniqueName(upload.path), rank: -addedCount++, detail: upload.isDemonstration ? "" : describeFile(upload.file) };
    enqueueItem(item);
    if (position === 0) queue.then(() => item.node?.scrollIntoView({ block: "nearest" })); // on a phone it is below the fold
  });
  refreshPage();
}

const addFiles = (files) => addUploads([...files].map((file) => ({ file, path: file.name })));

// Whether `file` is an image by its suffix or its signature, even a corrupt one.
async function isImage(file) {
  const { imageSuffixes, imageSignature, headerBytes } = data.skipRules;
  if (imageSuffixes.some((suffix) => file.name.toLowerCase().endsWith(suffix))) return true;
  const header = String.fromCharCode(...new Uint8Array(await file.slice(0, headerBytes).arrayBuffer()));
  const isDicom = /^(.{128}DICM|[\x02\x08]\0)/s.test(header);
  return isDicom ? file.name.toUpperCase() !== "DICOMDIR" : new RegExp(`^(${imageSignature})`, "s").test(header);
}

// Returns the uploads in a dropped file or directory. Inside a directory, it skips what `pneumo predict` skips.
async function listUploads(entry, isInDirectory = false) {
  const { systemNames, outputMarkers } = data.skipRules;
  const path = entry.fullPath.slice(1);
  try {
    if (entry.isFile) {
      const file = await new Promise((resolve, reject) => entry.file(resolve, reject));
      if (!isInDirectory || (await isImage(file))) return [{ file, path, isInDirectory }];
      skippedCount++;
      return [];
    }
    const reader = entry.createReader();
    const children = [];
    for (;;) { // a directory is listed in batches
      const part = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
      if (!part.length) break;
      children.push(...part);
    }
    if (isInDirectory && children.some(({ name }) => outputMarkers.includes(name))) return [];
    const visibleChildren = children.filter(({ name }) => !name.startsWith(".") && !systemNames.includes(name.toLowerCase()));
    visibleChildren.sort((a, b) => collator.compare(a.name, b.name));
    return (await Promise.all(visibleChildren.map((child) => listUploads(child, true)))).flat();
  } catch {
    return [{ file: new File([], entry.name), path }]; // listed as not scored, rather than lost
  }
}

async function addDropped({ files, items: dropped }) {
  const entries = [...dropped].map((item) => item.webkitGetAsEntry()).filter(Boolean);
  if (entries.some((entry) => entry.isDirectory)) addUploads((await Promise.all(entries.map((entry) => listUploads(entry)))).flat());
  else addFiles(files);
}

// As `pneumo predict` writes it: no text can run as a spreadsheet's formula.
function formatCsvField(value, prefix) {
  if (typeof value !== "string") return value ?? "";
  const text = data.formulaPrefixes.includes(value[0]) ? prefix + value : value;
  return /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

// Generated in the browser, so that it needs no server.
function downloadCsv() {
  const header = data.columns.map((name) => formatCsvField(name, "'"));
  const pendingRows = [...pendingItems].filter((item) => !item.row && !item.isDemonstration).map(({ path }) => ({ path, error: PENDING_MESSAGE }));
  const rows = [...items.map(({ row }) => row).filter((row) => !row.isDemonstration), ...pendingRows].map((row) => data.columns.map((name) => formatCsvField(row[name], name === "path" ? "./" : "'")));
  const lines = [header, ...rows].map((fields) => `${fields.join(",")}\n`);
  const href = URL.createObjectURL(new Blob(lines, { type: "text/csv" }));
  createElement("a", { href, download: isPartial() ? "predictions-partial.csv" : "predictions.csv" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
  hasUnsavedResults = false;
}

function clearResults() {
  if (hasUnsavedWork() && !confirm("Clear the results? Some have not been downloaded.")) return;
  controller.abort();
  controller = new AbortController();
  items.length = 0;
  pendingItems.clear();
  skippedCount = 0;
  visibleCount = PAGE_SIZE;
  hasUnsavedResults = false;
  nameCounts.clear();
  resetFilters();
  $("pick").focus();
  showMessages(data.messages);
  refreshPage();
}

$("pick").addEventListener("click", () => $("files").click());
$("files").addEventListener("change", ({ target }) => { addFiles(target.files); target.value = ""; });
$("download").addEventListener("click", downloadCsv);
$("clear").addEventListener("click", clearResults);
$("retry").addEventListener("click", () => {
  $("status").focus(); // the button goes away
  retry(items.filter((item) => item.retry));
});
addEventListener("beforeunload", (event) => { if (hasUnsavedWork()) event.preventDefault(); });
for (const button of $("demo-images").querySelectorAll("button")) {
  const bytes = Uint8Array.from(atob(button.firstChild.src.split(",")[1]), (character) => character.charCodeAt(0));
  button.addEventListener("click", () => addUploads([{ file: new File([bytes], button.dataset.name), path: button.dataset.name, isDemonstration: !data.isSynthetic }]));
}
for (const kind of ["dragenter", "dragover", "dragleave", "drop"]) {
  document.addEventListener(kind, (event) => {
    event.preventDefault(); // or the browser would open the file
    document.body.classList.toggle("dragging", kind === "dragenter" || kind === "dragover");
    if (kind === "drop") addDropped(event.dataTransfer);
  });
}
