// Entry point. Renders the screen that the route selects, and renders it again on every state change.
import { TOOLS, getToolUndo, isToolAvailable, renderEditor } from "./editor.js";
import { isBusy, renderHome } from "./home.js";
import { OVERLAYS } from "./overlays.js";
import {
  enqueueRequest,
  events,
  getItem,
  getPreference,
  getRoute,
  pollStatus,
  setPreference,
  store,
  updateRoute,
} from "./store.js";
import { openExportDialog, openShortcutsDialog, renderDialog } from "./ui/dialogs.js";
import { createIcon, createIconButton, h, replaceChildren } from "./ui/dom.js";
import { renderNotifications } from "./ui/notifications.js";
import { installDropHandlers, openFilePicker } from "./upload.js";

const [header, home, editor] = ["header", "home", "editor"].map((id) => document.getElementById(id));

const isEditing = () => store.document.photos.length > 0 && isToolAvailable(getRoute().tool);
const getHomeState = () => String([isBusy(), store.status.needsDetection]);
const undoEdit = () => ((isEditing() && getToolUndo()) || (() => enqueueRequest("undo")))();
const redoEdit = () => enqueueRequest("redo");

let renderedHomeState;
let isPointerDown = false; // a button replaced between pointerdown and pointerup receives no click
let isRenderPending = false;

function renderPage() {
  isRenderPending = isPointerDown;
  if (!store.document || isPointerDown) return;
  const isEditorOpen = isEditing();
  [home.hidden, editor.hidden] = [isEditorOpen, !isEditorOpen];
  if (isEditorOpen) renderEditor();
  else renderHome(home);
  renderHeader(isEditorOpen);
  renderedHomeState = getHomeState();
  renderDialog();
  renderNotifications();
}

function renderProgress() {
  if (store.document && !isEditing() && getHomeState() !== renderedHomeState) renderPage();
  else renderNotifications();
}

function renderHeader(isEditorOpen) {
  const item = isEditorOpen && getItem(getRoute().item);
  const title = item ? item.name : isEditorOpen ? TOOLS[getRoute().tool].title : store.setup.directory;
  const createHistoryButton = (name, verb, label, onclick) =>
    createIconButton(name, label ? `${verb} ${label.toLowerCase()}` : verb, onclick, { disabled: !label });
  const createLabeledButton = (name, text, properties) =>
    h("button", { id: name, ariaLabel: text, ...properties }, createIcon(name), h("span", {}, text));
  document.title = title ? `${title} – panoweave` : "panoweave";
  replaceChildren(
    header,
    isEditorOpen
      ? h(
          "a.button.plain",
          { id: "back", href: "#", title: "All panoramas (Esc)", ariaLabel: "All panoramas" },
          createIcon("back"),
        )
      : h("a.brand", { href: "#" }, h("img", { src: "icon.svg", alt: "" }), "panoweave"),
    h(isEditorOpen ? "h1" : "p", {}, title),
    createHistoryButton(
      "undo",
      "Undo",
      isEditorOpen && getToolUndo() ? "placing a point" : store.status.undo,
      undoEdit,
    ),
    createHistoryButton("redo", "Redo", store.status.redo, redoEdit),
    createIconButton("shortcuts", "Shortcuts (?)", openShortcutsDialog),
    createLabeledButton("add", "Add photos", { onclick: () => openFilePicker() }),
    createLabeledButton("export", "Export", {
      className: "primary",
      onclick: openExportDialog,
      disabled: !store.document.items.length,
    }),
  );
}

function getKeyAction({ key, ctrlKey, metaKey, shiftKey, altKey }) {
  const lowercaseKey = key.toLowerCase();
  if (ctrlKey || metaKey) return { z: shiftKey ? redoEdit : undoEdit, y: redoEdit }[lowercaseKey];
  if (altKey) return null;
  const tool = Object.keys(TOOLS).find((name) => TOOLS[name].key === lowercaseKey);
  const overlay = Object.keys(OVERLAYS).find((name) => name[0] === lowercaseKey);
  if (isEditing() && tool && isToolAvailable(tool)) return () => updateRoute({ tool });
  if (isEditing() && overlay) return () => setPreference(overlay, !getPreference(overlay));
  return { e: openExportDialog, "?": openShortcutsDialog, escape: () => (location.hash = "") }[lowercaseKey];
}

addEventListener("keydown", (event) => {
  const action =
    store.document && !event.target.closest("dialog, select, [type=number], [type=text]") && getKeyAction(event);
  if (!action) return;
  event.preventDefault();
  action();
});

addEventListener(
  "pointerdown",
  ({ button, target }) => (isPointerDown = !button && Boolean(target.closest("button, a, label, summary"))),
);
for (const type of ["pointerup", "pointercancel", "contextmenu"]) {
  addEventListener(type, () => {
    isPointerDown = false;
    setTimeout(() => isRenderPending && renderPage());
  });
}

addEventListener("hashchange", () => {
  const wasEditorHidden = editor.hidden;
  if (wasEditorHidden && store.document && isEditing()) store.rejectedFiles = []; // their list would cover the tools
  renderPage();
  if (wasEditorHidden && !editor.hidden)
    editor.querySelector(".viewer:not([hidden], [hidden] *)")?.focus({ focusVisible: false });
});

events.addEventListener("change", renderPage);
events.addEventListener("progress", renderProgress);
installDropHandlers(document.getElementById("drop-overlay"));
pollStatus();
