// Controls that select the photo that a tool edits.
import { createThumbnail } from "../resources.js";
import { getPhoto, store, updateRoute } from "../store.js";
import { h } from "../ui/dom.js";

/** Return the photo `requestedId` if it is in `photoIds`, and otherwise the first photo. */
export const getSelectedPhoto = (photoIds, requestedId) =>
  getPhoto(photoIds.includes(requestedId) ? requestedId : photoIds[0]);

export const createPhotoGrid = (photoIds, selectedPhoto) =>
  h(
    "div.grid",
    { role: "group", ariaLabel: "Photos" },
    photoIds.map(getPhoto).map((photo) => {
      const state = { ariaPressed: photo === selectedPhoto, onclick: () => updateRoute({ photo: photo.id }) };
      return h(
        "button",
        { id: `photo-${photo.id}`, title: photo.name, ariaLabel: photo.name, ...state },
        createThumbnail(photo),
        photo.maskPolygons.length > 0 && h("span.badge", {}, "Mask"),
      );
    }),
  );

/** Create a drop-down list that sets the route parameter `routeKey` to any photo except `excludedPhoto`. */
export function createPhotoSelect(title, routeKey, selectedPhoto, excludedPhoto) {
  const options = store.document.photos
    .filter((photo) => photo !== excludedPhoto)
    .map(
      (photo) => new Option(photo.name + (photo.reason ? " (excluded)" : ""), photo.id, false, photo === selectedPhoto),
    );
  const onchange = ({ target }) => updateRoute({ [routeKey]: target.value });
  return h(
    "div.field.wide",
    {},
    h("label", { htmlFor: `select-${routeKey}` }, title),
    h("select", { id: `select-${routeKey}`, onchange }, options),
  );
}
