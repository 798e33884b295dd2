// The cards of the home screen: one per panorama, and one per file that is in none.
import { createItemImages, createThumbnail } from "../resources.js";
import { emitEvent, formatRouteHash, getPhoto, store, submitEdit } from "../store.js";
import {
  capitalizeText,
  createButton,
  createHint,
  createIcon,
  createIconButton,
  createRow,
  formatCount,
  formatSentence,
  formatSize,
  h,
} from "./dom.js";

const MAX_FILMSTRIP_LENGTH = 40;

export function formatItemSummary(item) {
  const view = item.isPlanar && item.projection === "rectilinear" ? "Flat" : capitalizeText(item.projection);
  return [formatCount(item.photos.length, "photo"), formatSize(item.exportSize), view].join(" · ");
}

const removeFiles = (entries) => submitEdit("RemoveFiles", { fileIds: entries.flatMap(({ fileIds }) => fileIds) });

/** A photo that shares its file with others, such as a tile of a slide, is excluded instead. */
function removePhoto(photo) {
  const sharesFile = store.document.photos.some((other) => other !== photo && other.fileIds[0] === photo.fileIds[0]);
  return sharesFile && !photo.isLens ? submitEdit("ExcludePhoto", { photoId: photo.id }) : removeFiles([photo]);
}

export function createItemCard(item) {
  const photos = item.photos.map(getPhoto).filter(Boolean);
  const getHref = (tool, photo) => formatRouteHash({ item: item.id, tool, photo: photo?.id });
  const sharesPhotos = store.document.items.some(
    (other) => other !== item && !other.corners && other.photos.includes(item.photos[0]),
  );
  const removeItem = () =>
    item.corners || sharesPhotos ? submitEdit("RemoveItem", { itemId: item.id }) : removeFiles(photos);
  const createFrame = (photo) =>
    h(
      "li",
      {},
      h("a", { href: getHref("mask", photo), title: photo.name, ariaLabel: photo.name }, createThumbnail(photo)),
      createIconButton("close", `Remove ${photo.name}`, () => removePhoto(photo), { id: "" }),
    );
  return h(
    "li.item",
    {},
    h(
      "a.card.thumbnail",
      { id: `item-${item.id}`, href: getHref("view"), ariaLabel: `${item.name}, ${formatItemSummary(item)}` },
      createItemImages(item),
      item.isDraft ? h("span.badge.draft", {}, "Blending…") : item.wrapsHorizontally && h("span.badge", {}, "360°"),
    ),
    h(
      "div.title",
      {},
      createNameInput(item),
      item.warningCount > 0 && h("a.warning", { href: getHref("check") }, formatCount(item.warningCount, "warning")),
      createIconButton("remove", `Remove ${item.name}`, removeItem, { id: `remove-${item.id}` }),
    ),
    createHint(formatItemSummary(item)),
    !item.corners && h("ol.filmstrip", {}, photos.slice(0, MAX_FILMSTRIP_LENGTH).map(createFrame)),
  );
}

function createNameInput(item) {
  const onchange = async ({ target }) =>
    (await submitEdit("RenameItem", { itemId: item.id, name: target.value })) || emitEvent();
  return h("input", {
    id: `name-${item.id}`,
    type: "text",
    ariaLabel: "Name",
    maxLength: 60,
    value: item.name,
    onchange,
  });
}

/** `photo` is an excluded photo, or an unusable file, which has no ID. */
export function createExcludedPhotoCard(photo) {
  const createToolLink = (title, tool) => h("a.button", { href: formatRouteHash({ tool, photo: photo.id }) }, title);
  const includePhoto = () => submitEdit("IncludePhoto", { photoId: photo.id });
  return h(
    "li",
    {},
    h("div.thumbnail", {}, photo.id ? createThumbnail(photo) : [createIcon("close"), h("span.badge", {}, "Unusable")]),
    h(
      "div.title",
      {},
      h("h3", { title: photo.name }, photo.name),
      createIconButton("remove", `Remove ${photo.name}`, () => removeFiles([photo]), { id: "" }),
    ),
    createHint(photo.isExcluded ? "You excluded it." : formatSentence(photo.reason)),
    photo.id &&
      createRow(
        photo.isExcluded
          ? createButton("Include", includePhoto, { id: `include-${photo.id}` })
          : store.document.photos.length > 1 && createToolLink("Control points…", "points"),
        createToolLink("Rectify…", "rectify"),
      ),
  );
}
