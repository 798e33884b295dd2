// The view tool: view mode, overlays, image options and the photo list.
import { getIndexColor } from "../drawing.js";
import { OVERLAYS, getWeakPairs } from "../overlays.js";
import { createImage, createThumbnail } from "../resources.js";
import {
  formatRouteHash,
  getPhoto,
  getPreference,
  savePreference,
  setPreference,
  store,
  submitEdit,
} from "../store.js";
import { formatItemSummary } from "../ui/cards.js";
import {
  capitalizeText,
  createButton,
  createField,
  createHint,
  createIconButton,
  createSection,
  createSegmentedControl,
  h,
} from "../ui/dom.js";
import { createCollapsible, createItemFields, matchNames, setItemOptions } from "../ui/option-fields.js";

export const isExportOption = matchNames(
  "scale",
  "width",
  "quality",
  "depth",
  "strip_metadata",
  "strip_location",
  "tiff_compression",
);

const isNadirOption = matchNames("nadir_radius");

let hoveredPhotoId;

export function createViewTool(item, _, { redraw }) {
  const viewKey = `view ${item.id}`;
  const view = item.isPlanar ? "image" : getPreference(viewKey, item.wrapsHorizontally ? "f" : "image");
  const projectionFields = item.corners ? [] : createItemFields(item, matchNames("projection"));
  // The projection has no effect on the 360° view, so switch to the flat view.
  projectionFields[0]?.addEventListener("change", () => savePreference(viewKey, "image"));
  return {
    face: view,
    getHighlightedPhotoId: () => hoveredPhotoId,
    panel: [
      createSection(
        "View",
        createHint(formatItemSummary(item)),
        !item.isPlanar &&
          createSegmentedControl("View", { image: "Flat", f: "360°" }, view, (value) => setPreference(viewKey, value)),
        projectionFields,
        !item.corners && createProjectionGallery(item, () => savePreference(viewKey, "image")),
        item.corners && createButton("Remove this image", () => submitEdit("RemoveItem", { itemId: item.id })),
      ),
      !item.corners && createOverlaySection(item),
      createSection(
        "Image",
        createItemFields(
          item,
          (control) => control.group === "image" && !isExportOption(control) && !isNadirOption(control),
        ),
        item.wrapsHorizontally && createNadirFields(item),
      ),
      !item.corners &&
        createSection(
          "Photos",
          h(
            "ol.photos",
            {},
            item.photos.map((id, index) => createPhotoListItem(id, index, redraw)),
          ),
        ),
    ],
  };
}

/** The thumbnails load only while the gallery is open, so that they do not delay a change of view. */
function createProjectionGallery(item, onSelect) {
  const { choices } = store.setup.controls.find(matchNames("projection"));
  const buttons = choices
    .filter((projection) => projection !== "auto")
    .map((projection) => {
      const onclick = () => {
        onSelect();
        setItemOptions(item, { projection });
      };
      return h(
        "button",
        { id: `projection-${projection}`, ariaPressed: projection === item.projection, onclick },
        createImage(`api/items/${item.cacheKey}/projections/${projection}`, { loading: "lazy" }),
        h("span", {}, capitalizeText(projection)),
      );
    });
  return createCollapsible("Compare projections", h("div.grid.projections", {}, buttons));
}

/** The patch is one of the photos that are in no panorama, such as a dropped logo. */
function createNadirFields(item) {
  const { nadir } = item.options;
  const options = store.document.photos
    .filter(({ id, reason }) => reason || id === nadir)
    .map(({ id, name }) => new Option(name, id, false, id === nadir));
  const onchange = ({ target }) => submitEdit("SetNadir", { itemId: item.id, photoId: target.value || null });
  const select = h("select", { id: "nadir", onchange }, new Option("None", ""), options);
  return [
    createField("Nadir patch", select, { title: "Drop a logo on the page, then select it to cover the tripod" }),
    nadir && createItemFields(item, isNadirOption),
  ];
}

export function createOverlaySection(item) {
  const checkboxes = Object.entries(OVERLAYS).map(([name, title]) => {
    const onchange = ({ target }) => setPreference(name, target.checked);
    return h(
      "label.checkbox",
      {},
      h("input", { type: "checkbox", id: `show-${name}`, checked: getPreference(name, false), onchange }),
      title,
    );
  });
  return createSection("Show", checkboxes, getPreference("weak") && createWeakPairList(item));
}

function createWeakPairList(item) {
  const pairs = getWeakPairs(item);
  if (!pairs?.length) return createHint(pairs ? "Every pair of photos fits well." : "Scoring the overlaps…");
  return h(
    "ul.weak-pairs",
    {},
    pairs.map(({ photos, medianError, similarity }) => {
      const numbers = photos.map((id) => item.photos.indexOf(id) + 1).join(" and ");
      const scores = [
        similarity !== null && `${Math.round(100 * similarity)}% similarity`,
        medianError !== null && `${medianError.toFixed(1)} px error`,
      ];
      const href = formatRouteHash({ item: item.id, tool: "points", photo: photos[0], other: photos[1] });
      return h("li", {}, h("a", { href, title: "Click matching points" }, numbers), scores.filter(Boolean).join(", "));
    }),
  );
}

function createPhotoListItem(id, index, redraw) {
  const photo = getPhoto(id);
  const createHoverHandler = (photoId) => () => {
    hoveredPhotoId = photoId;
    redraw();
  };
  const excludePhoto = () => {
    hoveredPhotoId = null;
    submitEdit("ExcludePhoto", { photoId: id });
  };
  const numberBadge = h("span.number", {}, index + 1);
  numberBadge.style.background = getIndexColor(index);
  return h(
    "li",
    { onpointerenter: createHoverHandler(id), onpointerleave: createHoverHandler(null) },
    numberBadge,
    createThumbnail(photo),
    h("span.name", { title: photo.name }, photo.name.split("/").pop()),
    createIconButton("close", `Exclude ${photo.name}`, excludePhoto, { id: `exclude-${index}` }),
  );
}
