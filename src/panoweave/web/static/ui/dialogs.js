// The export dialog and the keyboard shortcut dialog.
import { TOOLS } from "../editor.js";
import { getItem, getPreference, getRoute, postRequest, setPreference, store } from "../store.js";
import { isExportOption } from "../tools/view.js";
import {
  createButton,
  createHint,
  createIconButton,
  createRow,
  createSegmentedControl,
  formatCount,
  formatSentence,
  formatSize,
  h,
  replaceChildren,
} from "./dom.js";
import { createItemFields } from "./option-fields.js";

// The formats that an export option affects, unless it affects all.
const OPTION_FORMATS = {
  quality: ["jpg", "webp", "avif", "html", "tif", "ome"],
  tiff_compression: ["tif", "ome"],
  strip_location: ["png", "tif", "ome", "psd", "psb", "exr", "hdr", "zarr"],
};

const dialog = document.getElementById("dialog");

let createContent;

dialog.onclose = () => dialog.open || dialog.replaceChildren();

export const openExportDialog = () => store.document.items.length && openDialog(createExportForm);
export const openShortcutsDialog = () => openDialog(createShortcutList);

export function renderDialog() {
  if (!dialog.open) return;
  const [title, ...content] = createContent();
  const closeButton = createIconButton("close", "Close", () => dialog.close(), { id: "close-dialog" });
  replaceChildren(dialog, h("header", {}, h("h2", { id: "dialog-title" }, title), closeButton), content);
}

function openDialog(contentFactory) {
  createContent = contentFactory;
  dialog.showModal();
  renderDialog();
  (dialog.querySelector(".primary") ?? dialog.querySelector("button")).focus();
}

export function openConfirmationDialog(title, text, action, onConfirm) {
  const onclick = () => {
    dialog.close();
    onConfirm();
  };
  openDialog(() => [title, h("p", {}, text), createRow(createButton(action, onclick, { className: "danger" }))]);
}

export const createDownloadLink = ({ id }, text) => h("a.button", { href: `api/downloads/${id}`, download: "" }, text);

function createExportForm() {
  const { items } = store.document;
  const currentItem = getItem(getRoute().item) ?? (items.length === 1 ? items[0] : null);
  const scope = currentItem && (items.length === 1 || getPreference("scope") !== "all") ? "one" : "all";
  const format = getPreference("format", "jpg");

  const isApplicableOption = (control) =>
    isExportOption(control) && (OPTION_FORMATS[control.name]?.includes(format) ?? true);

  async function startExport() {
    dialog.close();
    const itemIds = (scope === "one" ? [currentItem] : items).map(({ id }) => id);
    if ((await Promise.all(store.pendingEdits)).includes(false)) return; // e.g. a just-entered width was rejected
    const previousDownloadId = store.status.download?.id;
    await postRequest("export", { itemIds, format }); // if some items fail, the others are still downloaded
    if (store.status.download?.id === previousDownloadId) return;
    createDownloadLink(store.status.download).click();
    setPreference("downloaded", store.status.download.id);
  }

  const formatInputs = Object.entries(store.setup.formats).map(([value, [title, description]]) => {
    const input = h("input", { type: "radio", name: "format", id: `format-${value}`, checked: value === format });
    input.onchange = () => setPreference("format", value);
    return h("label", {}, input, h("b", {}, title), h("small", {}, description));
  });
  const { download } = store.status;
  return [
    "Export",
    currentItem &&
      items.length > 1 &&
      createSegmentedControl("What to export", { one: currentItem.name, all: `All ${items.length}` }, scope, (value) =>
        setPreference("scope", value),
      ),
    h("div.formats", { role: "radiogroup", ariaLabel: "Format" }, formatInputs),
    scope === "one" && h("div.fields", {}, createItemFields(currentItem, isApplicableOption)),
    createHint(
      scope === "one"
        ? `${formatSize(currentItem.exportSize)} pixels.`
        : formatSentence(`${formatCount(items.length, "image")} in one ZIP file, each with its own settings`),
    ),
    createRow(
      download && createDownloadLink(download, `Last export: ${download.name}`),
      createButton("Export", startExport, { className: "primary", id: "start-export" }),
    ),
  ];
}

function createShortcutList() {
  const shortcuts = [
    ...Object.values(TOOLS).map(({ key, title }) => [key.toUpperCase(), title]),
    ["O, S, W", "Show outlines, seams, weak pairs"],
    ["Arrows", "Move the image; finely with Shift"],
    ["+, −, 0, 1", "Zoom in, out, to fit, to full resolution"],
    ["Enter", "Click at the middle of the image"],
    ["Ctrl+Z", "Undo; redo with Shift"],
    ["E", "Export"],
    ["Esc", "Cancel a drag, or go back to all panoramas"],
  ];
  return [
    "Keyboard shortcuts",
    h(
      "dl.shortcuts",
      {},
      shortcuts.map(([key, description]) => [h("dt", {}, h("kbd", {}, key)), h("dd", {}, description)]),
    ),
  ];
}
