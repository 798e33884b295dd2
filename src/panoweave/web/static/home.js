// The home screen: a drop zone, then the detected panoramas and the excluded photos.
import { fetchCached, invalidateCached } from "./resources.js";
import { emitEvent, enqueueRequest, showError, store, submitEdit } from "./store.js";
import { createExcludedPhotoCard, createItemCard } from "./ui/cards.js";
import { openConfirmationDialog } from "./ui/dialogs.js";
import {
  createButton,
  createHint,
  createIcon,
  createRow,
  createSection,
  formatCount,
  h,
  replaceChildren,
} from "./ui/dom.js";
import { createCollapsible, createOptionFields } from "./ui/option-fields.js";
import { openFilePicker } from "./upload.js";

const INITIAL_EXCLUDED_LIMIT = 60;

let excludedLimit = INITIAL_EXCLUDED_LIMIT;

export const isBusy = () => Boolean(store.upload || store.pendingEdits.size || store.status.progress.edit);

export function renderHome(element) {
  const { document: doc, status } = store;
  if (!doc.photos.length && !doc.unusableFiles.length)
    return replaceChildren(element, isBusy() ? createBusyState() : [createEmptyState(), createFileSection()]);
  const excludedPhotos = [...doc.photos.filter((photo) => photo.reason || photo.isExcluded), ...doc.unusableFiles];
  const showAll = () => {
    excludedLimit = Infinity;
    renderHome(element);
  };
  replaceChildren(
    element,
    status.needsDetection && !isBusy() && createDetectionBanner(),
    status.isRestored &&
      h(
        "div.banner",
        {},
        h("span", {}, "This is your earlier work, with its edits."),
        createDiscardButton("start-over"),
      ),
    doc.items.length
      ? createSection(
          formatHeading(doc),
          doc.notes.map((note) => createHint(note)),
          h("ul.cards", {}, doc.items.map(createItemCard)),
        )
      : createNoPanoramaState(),
    excludedPhotos.length > 0 &&
      createSection(
        `${formatCount(excludedPhotos.length, "photo")} excluded`,
        h("ul.excluded-photos", {}, excludedPhotos.slice(0, excludedLimit).map(createExcludedPhotoCard)),
        excludedPhotos.length > excludedLimit && createButton("Show all", showAll),
      ),
    createCollapsible(
      "Alignment settings",
      createHint("A change searches all the photos again. Your edits are kept."),
      h(
        "div.fields",
        {},
        createOptionFields(
          ({ group }) => group === "alignment",
          doc.options,
          (options) => submitEdit("DetectPanoramas", { options }),
        ),
      ),
    ),
    createFileSection(),
  );
}

function createFileSection() {
  const { directory } = store.setup;
  const { removedFileIds, photos } = store.document;
  const restoreFiles = () => submitEdit("DetectPanoramas", { restoredFileIds: removedFileIds });
  return h(
    "footer",
    {},
    store.status.notes.map((note) => createHint(note)),
    createRow(
      (directory || photos.length > 0) && createButton("Rescan", () => submitEdit("DetectPanoramas")),
      removedFileIds.length > 0 &&
        createButton(`Restore ${formatCount(removedFileIds.length, "removed file")}`, restoreFiles),
      (photos.length > 0 || store.status.uploadCount > 0) && createDiscardButton("discard"),
    ),
    fetchCached("sessions", "api/sessions")?.map(createSessionRow),
  );
}

function createDiscardButton(id) {
  const text =
    "This deletes the edits and the stored copies of dropped files, and cannot be undone. Your original files stay.";
  const onclick = () => openConfirmationDialog("Delete this work?", text, "Delete", () => enqueueRequest("discard"));
  return createButton("Delete this work…", onclick, { id });
}

/** Create the row of another session that holds dropped files. */
function createSessionRow({ id, source, fileCount, bytes }) {
  const text = `${formatCount(fileCount, "dropped file")} (${Math.ceil(bytes / 1e6)} MB) and their edits are saved for “${`panoweave serve ${source}`.trim()}”.`;
  async function deleteSession() {
    const response = await fetch(`api/sessions/${id}`, { method: "DELETE" });
    if (!response.ok) showError((await response.json()).error);
    invalidateCached("sessions");
    emitEvent();
  }
  const onclick = () => openConfirmationDialog("Delete that work?", text, "Delete", deleteSession);
  return h("div.banner", {}, h("span", {}, text), createButton("Delete…", onclick, { id: `delete-${id}` }));
}

function formatHeading({ items }) {
  const rectifiedCount = items.filter((item) => item.corners).length;
  const counts = [
    [items.length - rectifiedCount, "panorama"],
    [rectifiedCount, "rectified image"],
  ];
  return counts
    .filter(([count]) => count)
    .map((count) => formatCount(...count))
    .join(" and ");
}

const createBusyState = () =>
  h(
    "div.empty-state.busy",
    {},
    createIcon("photos"),
    h("h1", {}, "Looking for panoramas"),
    createHint(
      store.upload
        ? "Keep this page open until the photos are in."
        : "You can reload or close this page; the work goes on.",
    ),
  );

function createEmptyState() {
  const { directory, limits } = store.setup;
  const hasNoPhotos = !store.status.needsDetection && (directory || store.status.uploadCount > 0);
  return [
    store.status.needsDetection && createDetectionBanner(),
    h(
      "div.empty-state",
      {},
      createIcon("photos"),
      h("h1", {}, "Drop photos or a whole directory here"),
      createHint(
        hasNoPhotos
          ? `There are no photos in ${directory ?? "what was added"}.`
          : "In any order. Every panorama among them is found, and nothing leaves this computer.",
      ),
      createRow(
        createButton("Choose photos", () => openFilePicker(), { className: "primary" }),
        createButton("Choose a directory", () => openFilePicker({ isDirectory: true })),
      ),
      h(
        "p.small",
        {},
        `JPEG, PNG, TIFF, WebP, HEIC, RAW, a panning video, or a project. Up to ${formatCount(limits.fileCount, "file")} of ${limits.fileBytes / 1e9} GB each, and ${limits.totalBytes / 1e9} GB in total.`,
      ),
    ),
  ];
}

const createDetectionBanner = () =>
  h(
    "div.banner",
    {},
    h("span", {}, "Some photos have not been searched yet."),
    createButton("Find panoramas", () => submitEdit("DetectPanoramas"), { className: "primary" }),
  );

const createNoPanoramaState = () =>
  h(
    "div.empty-state.compact",
    {},
    createIcon("photos"),
    h("h1", {}, "No panorama among these photos"),
    createHint(
      "A panorama takes at least two photos that overlap by about a quarter. Add more, or join two by clicking matching points.",
    ),
    createRow(createButton("Add photos", () => openFilePicker(), { className: "primary" })),
  );
