// Client state. The server holds the document, the URL hash holds the route, and sessionStorage holds preferences.

const POLL_INTERVAL_MS = 60; // throttles progress updates

export const store = {
  setup: null,
  status: null,
  document: null,
  pendingEdits: new Set(), // requests awaiting a response
  upload: null, // upload progress
  failedUploads: [], // { file, name } entries that could not be sent
  rejectedFiles: [], // { name, reason } entries of the last drop
  errorMessage: null, // from the client or from a rejected request
  isOffline: false,
};

let lastRequest = Promise.resolve();

/** Emits "change" when the document or the route changes, and "progress" when only the progress does. */
export const events = new EventTarget();
export const emitEvent = (type = "change") => events.dispatchEvent(new Event(type));

export const getRoute = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
export const formatRouteHash = (parameters) =>
  `#${new URLSearchParams(Object.entries(parameters).filter(([, value]) => value))}`;
export const updateRoute = (changes) => location.replace(formatRouteHash({ ...getRoute(), ...changes }));

const getStorageKey = (name) => `${location.pathname} ${name}`;
export const getPreference = (name, defaultValue) =>
  JSON.parse(sessionStorage.getItem(getStorageKey(name))) ?? defaultValue;
export const savePreference = (name, value) => sessionStorage.setItem(getStorageKey(name), JSON.stringify(value));

export function setPreference(name, value) {
  savePreference(name, value);
  emitEvent();
}

/** Set the preference `name` to `value`, in a way that `getDraftUndo` can revert. */
export function setDraft(name, value) {
  savePreference(`${name} history`, [...getPreference(`${name} history`, []), getPreference(name, null)]);
  setPreference(name, value);
}

export const clearDraft = (name) => [name, `${name} history`].forEach((key) => savePreference(key, null));

/** Return a function that reverts the last `setDraft` of `name`, or undefined if there is none. */
export function getDraftUndo(name) {
  const history = getPreference(`${name} history`, []);
  if (!history.length) return undefined;
  return () => {
    savePreference(`${name} history`, history.slice(0, -1));
    setPreference(name, history.at(-1));
  };
}

export function showError(errorMessage) {
  store.errorMessage = errorMessage;
  emitEvent("progress");
}

export const getPhoto = (id) => store.photos.get(id);
export const getItem = (id) => store.document.items.find((item) => item.id === Number(id));
export const findPanoramaByPhoto = (photoId) =>
  store.document.items.find((item) => !item.corners && item.photos.includes(photoId));

/** POST `body` to `path` and return whether it succeeded. On failure, a notification shows the error. */
export async function postRequest(path, body) {
  store.errorMessage = null;
  savePreference("dismissed", null);
  try {
    const response = await fetch(`api/${path}?version=${store.status.version}`, {
      method: "POST",
      body: JSON.stringify(body),
    });
    const result = await response.json();
    if (result.error) showError(result.error);
    else applyStatus(result);
    return response.ok;
  } catch {
    showError("The server did not answer.");
    return false;
  }
}

/** Like `postRequest`, after the earlier edits, since concurrent requests may reach the server in any order. */
export const enqueueRequest = (path, body) => (lastRequest = lastRequest.then(() => postRequest(path, body)));

export function submitEdit(kind, fields = {}) {
  const request = enqueueRequest("edit", { kind, ...fields }).finally(() => {
    store.pendingEdits.delete(request);
    emitEvent("progress");
  });
  store.pendingEdits.add(request);
  emitEvent("progress");
  return request;
}

export const cancelTasks = (queueName) => fetch(`api/cancel?queue=${queueName}`, { method: "POST" });

/** Long-poll the server status for the lifetime of the page. */
export async function pollStatus() {
  for (;;) {
    const { status } = store;
    let nextStatus = null;
    try {
      store.setup ??= await (await fetch("api/setup")).json();
      const query = status && !store.isOffline ? `?revision=${status.revision}&version=${status.version}` : "";
      nextStatus = await (await fetch(`api/status${query}`)).json();
    } catch {
      // The server has stopped, or another process has taken its port.
    }
    store.isOffline = !nextStatus;
    if (nextStatus) applyStatus(nextStatus);
    else emitEvent("progress");
    await new Promise((resolve) => setTimeout(resolve, nextStatus ? POLL_INTERVAL_MS : 2000));
  }
}

function applyStatus(status) {
  const previousStatus = store.status;
  const isNewVersion = status.version !== previousStatus?.version;
  if (status.revision < previousStatus?.revision || (isNewVersion && !status.document)) return;
  store.status = status;
  if (isNewVersion) {
    store.document = status.document;
    store.photos = new Map(status.document.photos.map((photo) => [photo.id, photo]));
  }
  emitEvent(isNewVersion ? "change" : "progress");
}
