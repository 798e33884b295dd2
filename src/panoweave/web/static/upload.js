// Uploads dropped or selected files, then requests panorama detection.
import { emitEvent, showError, store, submitEdit } from "./store.js";
import { formatCount, h } from "./ui/dom.js";
import { getRetryDelay } from "./viewer/tiles.js";

const MAX_CONCURRENT_UPLOADS = 3;
const MAX_ATTEMPT_COUNT = 3;

let queue = Promise.resolve();

export function openFilePicker({ isDirectory = false } = {}) {
  const accept = isDirectory ? "" : store.setup.suffixes.join();
  const input = h("input", { type: "file", multiple: true, webkitdirectory: isDirectory, accept });
  input.onchange = () =>
    enqueueUpload([...input.files].map((file) => ({ file, name: file.webkitRelativePath || file.name })));
  input.click();
}

export function installDropHandlers(overlay) {
  const hasFiles = (event) => event.dataTransfer.types.includes("Files");
  const acceptDrag = (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    overlay.hidden = false;
  };
  for (const type of ["dragenter", "dragover"]) addEventListener(type, acceptDrag);
  overlay.ondragleave = () => (overlay.hidden = true);
  addEventListener("drop", async (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    overlay.hidden = true;
    const items = [...event.dataTransfer.items].filter((item) => item.kind === "file");
    const toNamedFile = (file) => ({ file, name: file.name });
    const fileLists = items.map((item) =>
      item.webkitGetAsEntry() ? listFiles(item.webkitGetAsEntry()) : toNamedFile(item.getAsFile()),
    );
    try {
      enqueueUpload((await Promise.all(fileLists)).flat());
    } catch (error) {
      showError(`What was dropped cannot be read: ${error.message}`);
    }
  });
  addEventListener("beforeunload", (event) => store.upload && event.preventDefault());
}

async function listFiles(entry) {
  if (entry.name.startsWith(".")) return [];
  if (entry.isFile)
    return [{ file: await new Promise((...callbacks) => entry.file(...callbacks)), name: entry.fullPath.slice(1) }];
  const [reader, files] = [entry.createReader(), []];
  for (let batch; (batch = await new Promise((...callbacks) => reader.readEntries(...callbacks))).length;) {
    files.push(...(await Promise.all(batch.map(listFiles))).flat());
  }
  return files;
}

export function retryFailedUploads() {
  enqueueUpload(store.failedUploads);
}

/** As on the command line, a video is accepted only when given directly, not inside a directory. */
function findRejectionReason({ file, name }) {
  const { suffixes, videoSuffixes, limits } = store.setup;
  const suffix = name.match(/\.[^./]*$/)?.[0].toLowerCase();
  if (!suffixes.includes(suffix)) return "it is not a supported photo, video or project format";
  if (name.includes("/") && videoSuffixes.includes(suffix)) return "a video is used only if it is dropped alone";
  if (file.size > limits.fileBytes) return `it exceeds the limit of ${limits.fileBytes / 1e9} GB per file`;
  return null;
}

function enqueueUpload(candidates) {
  const entries = candidates
    .filter(({ name }) => !/(^|\/)\./.test(name))
    .map((entry) => ({ ...entry, reason: findRejectionReason(entry) }));
  const files = entries.filter(({ reason }) => !reason);
  const { fileCount } = store.setup.limits;
  store.rejectedFiles = entries.filter(({ reason }) => reason);
  store.failedUploads = store.failedUploads.filter((entry) => !candidates.includes(entry));
  showError(entries.length ? null : "There are no files in what was added.");
  if (files.length > fileCount)
    return showError(
      `Uploads are limited to ${formatCount(fileCount, "file")}. Start \`panoweave serve\` on the photo directory instead.`,
    );
  if (!files.length) return;
  location.hash = "";
  queue = queue.then(() => uploadFiles(files));
}

/** Return the server's answer, `{ fileIds }` or `{ error }`, or null if every attempt fails. */
async function sendFile({ file, name }, signal) {
  for (let failureCount = 0; failureCount < MAX_ATTEMPT_COUNT && !signal.aborted; failureCount++) {
    if (failureCount) await new Promise((resolve) => setTimeout(resolve, getRetryDelay(failureCount)));
    try {
      const response = await fetch(`api/upload?name=${encodeURIComponent(name)}`, {
        method: "PUT",
        body: file,
        signal,
      });
      if (response.status < 500) return await response.json();
    } catch {
      // The connection failed, or the file can no longer be read.
    }
  }
  return null;
}

async function uploadFiles(files) {
  const abortController = new AbortController();
  const { signal } = abortController;
  const [pendingFiles, restoredFileIds, failedFiles, rejectedFiles] = [[...files], [], [], []];
  const label = `Uploading ${formatCount(files.length, "file")}`;
  store.upload = { label, done: 0, total: files.length, cancel: () => abortController.abort() };
  emitEvent("progress");

  async function uploadPendingFiles() {
    for (let entry; !signal.aborted && (entry = pendingFiles.shift());) {
      const result = await sendFile(entry, signal);
      if (result?.error) rejectedFiles.push({ name: entry.name, reason: result.error });
      else if (result) restoredFileIds.push(...result.fileIds);
      else if (!signal.aborted) failedFiles.push(entry);
      store.upload.done++;
      emitEvent("progress");
    }
  }

  await Promise.all(Array.from({ length: MAX_CONCURRENT_UPLOADS }, uploadPendingFiles));
  const detection = signal.aborted || !restoredFileIds.length || submitEdit("DetectPanoramas", { restoredFileIds });
  store.failedUploads = [...store.failedUploads, ...failedFiles];
  store.rejectedFiles = [...store.rejectedFiles, ...rejectedFiles];
  store.upload = null;
  emitEvent("progress");
  await detection;
}
