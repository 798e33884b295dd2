// Notifications of progress, errors and completed exports, at the bottom of the page.
import { cancelTasks, emitEvent, getPreference, savePreference, store } from "../store.js";
import { retryFailedUploads } from "../upload.js";
import { createDownloadLink } from "./dialogs.js";
import { capitalizeText, createButton, createIconButton, formatCount, formatSentence, h } from "./dom.js";

const container = document.getElementById("notifications");
const notifications = new Map(); // reused across renders, so that a progress update does not discard a click

export function renderNotifications() {
  const { status, upload, isOffline } = store;
  const errorMessage =
    store.errorMessage ??
    Object.values(status?.errors ?? {}).find((text) => text && text !== getPreference("dismissed"));
  const progressByQueue = isOffline ? {} : { upload, ...status.progress };
  const newDownload = !isOffline && status.download?.id !== getPreference("downloaded") && status.download;
  const factories = new Map();
  if (isOffline)
    factories.set("offline", () =>
      createErrorNotification(
        "The server has stopped, and your edits are saved. Run `panoweave serve` again, and open the address that it prints.",
      ),
    );
  else if (errorMessage)
    factories.set(`error ${errorMessage}`, () =>
      createErrorNotification(errorMessage, () => dismissError(errorMessage)),
    );
  if (store.rejectedFiles.length) factories.set(store.rejectedFiles, createRejectionNotification);
  if (store.failedUploads.length && !isOffline) factories.set(store.failedUploads, createRetryNotification);
  if (newDownload) factories.set(`ready ${newDownload.id}`, () => createDownloadNotification(newDownload));
  for (const queueName in progressByQueue)
    if (progressByQueue[queueName]) factories.set(queueName, () => createProgressNotification(queueName));

  for (const [key, notification] of notifications)
    if (!factories.has(key) && notifications.delete(key)) notification.remove();
  for (const [key, createNotification] of factories)
    if (!notifications.has(key)) notifications.set(key, container.appendChild(createNotification()));
  for (const queueName in progressByQueue)
    if (progressByQueue[queueName]) updateProgress(notifications.get(queueName), progressByQueue[queueName]);
}

function dismissError(errorMessage) {
  if (store.errorMessage) store.errorMessage = null;
  else savePreference("dismissed", errorMessage);
  emitEvent("progress");
}

const createDismissButton = (onDismiss) => createIconButton("close", "Dismiss", onDismiss, { id: "" });

function createErrorNotification(text, onDismiss) {
  const parts = text.split("`").map((part, index) => (index % 2 ? h("code", {}, part) : part));
  return h("div.notification.error", { role: "alert" }, h("p", {}, parts), onDismiss && createDismissButton(onDismiss));
}

function createFileListNotification(title, lines, storeKey, action) {
  const onDismiss = () => {
    store[storeKey] = [];
    emitEvent("progress");
  };
  const list = h(
    "ul",
    {},
    lines.map((line) => h("li", {}, line)),
  );
  const content = h("div", {}, h("b", {}, title), list);
  return h("div.notification.error", { role: "alert" }, content, action, createDismissButton(onDismiss));
}

const createRejectionNotification = () =>
  createFileListNotification(
    `${formatCount(store.rejectedFiles.length, "file")} not added`,
    store.rejectedFiles.map(({ name, reason }) => `${name}: ${formatSentence(reason)}`),
    "rejectedFiles",
  );

const createRetryNotification = () =>
  createFileListNotification(
    `${formatCount(store.failedUploads.length, "file")} could not be sent`,
    store.failedUploads.map(({ name }) => name),
    "failedUploads",
    createButton("Retry", retryFailedUploads),
  );

function createDownloadNotification({ id, name }) {
  const onDismiss = () => {
    savePreference("downloaded", id);
    setTimeout(renderNotifications); // deferred, because a detached link does not navigate
  };
  const link = Object.assign(createDownloadLink({ id }, "Download"), { onclick: onDismiss });
  return h(
    "div.notification.delayed",
    { role: "status" },
    h("p", {}, `${name} is ready.`),
    link,
    createDismissButton(onDismiss),
  );
}

const createProgressNotification = (queueName) =>
  h(
    "div.notification.delayed",
    { role: "status" },
    h("div", {}, h("p", {}, h("b"), h("span", { ariaHidden: true })), h("progress", { ariaLabel: "Progress" })),
    createButton("Cancel", () => (queueName === "upload" ? store.upload.cancel() : cancelTasks(queueName)), {
      id: `cancel-${queueName}`,
    }),
  );

function updateProgress(notification, { label, stage, done, total }) {
  const [title, detail, progressBar] = notification.querySelectorAll("b, span, progress");
  if (title.textContent !== label) title.textContent = label;
  detail.textContent = [capitalizeText(stage ?? ""), total > 0 && `${done} of ${total}`].filter(Boolean).join(" · ");
  if (total) progressBar.value = done / total;
  else progressBar.removeAttribute("value");
}
