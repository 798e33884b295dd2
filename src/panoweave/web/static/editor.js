// The editor screen: one panorama and the active tool, which edits the panorama or its photos.
//
// A tool factory takes the open item (if any), the route and the `editor` callbacks. It returns the side `panel`,
// the panorama `face` to display, the viewer tool `panoramaTool`, `panes` (scenes to display above the panorama, each
// with its own `paneTool`), and `undo` if it has a change that is not yet in the document.
import { drawOverlays } from "./overlays.js";
import { createItemScene } from "./resources.js";
import { getItem, getPreference, getRoute, updateRoute } from "./store.js";
import { createCheckTool } from "./tools/check.js";
import { createControlPointTool } from "./tools/control-points.js";
import { createCropTool } from "./tools/crop.js";
import { createLevelTool } from "./tools/level.js";
import { createMaskTool } from "./tools/mask.js";
import { createRectifyTool } from "./tools/rectify.js";
import { createViewTool } from "./tools/view.js";
import { createIcon, h, replaceChildren } from "./ui/dom.js";
import { Viewer } from "./viewer/viewer.js";

const MARGIN = 20;

const isPanorama = (item) => item && !item.corners;

export const TOOLS = {
  view: { title: "View", key: "v", create: createViewTool, isAvailable: Boolean },
  level: { title: "Level", key: "l", create: createLevelTool, isAvailable: isPanorama },
  crop: { title: "Crop", key: "c", create: createCropTool, isAvailable: Boolean },
  check: { title: "Check", key: "k", create: createCheckTool, isAvailable: isPanorama },
  mask: { title: "Mask", key: "m", create: createMaskTool, isAvailable: isPanorama },
  points: { title: "Points", key: "j", create: createControlPointTool, isAvailable: (item) => !item?.corners },
  rectify: { title: "Rectify", key: "r", create: createRectifyTool, isAvailable: () => true },
};

const [toolbar, panel, panes] = ["tools", "panel", "panes"].map((id) => document.getElementById(id));
const panoramaViewer = new Viewer(document.getElementById("image"), "The panorama", MARGIN);
const paneViewers = [...panes.children].map((element) => new Viewer(element, "A photo", MARGIN / 2));
const captions = paneViewers.map(({ element }) => element.appendChild(h("span.caption")));

const editor = {
  redraw: () => [panoramaViewer, ...paneViewers].forEach((viewer) => viewer.redraw()),
  zoomToPoint: (point, scale) => panoramaViewer.zoomToPoint(point, scale),
};

let tool;

export const getToolUndo = () => tool?.undo;

export const isToolAvailable = (tool) =>
  Object.hasOwn(TOOLS, tool) && TOOLS[tool].isAvailable(getItem(getRoute().item));

export function renderEditor() {
  const route = getRoute();
  const item = getItem(route.item);
  tool = TOOLS[route.tool].create(item, route, editor);
  replaceChildren(
    toolbar,
    Object.entries(TOOLS).map(([name, { title, key }]) => {
      const state = {
        ariaPressed: name === route.tool,
        disabled: !isToolAvailable(name),
        onclick: () => updateRoute({ tool: name }),
      };
      return h(
        "button.plain",
        { id: `tool-${name}`, title: `${title} (${key.toUpperCase()})`, ...state },
        createIcon(name),
        title,
      );
    }),
  );
  replaceChildren(panel, tool.panel);

  panes.hidden = !tool.panes;
  panoramaViewer.element.hidden = !item || !tool.face;
  paneViewers.forEach(({ element }, index) => (element.hidden = !tool.panes?.[index]));
  tool.panes?.forEach(({ caption, scene, paneTool }, index) => {
    captions[index].textContent = caption;
    Object.assign(paneViewers[index], { tool: paneTool }).showScene(scene);
  });
  if (panoramaViewer.element.hidden) return;
  // Disable the tool until its scene is displayed, because its coordinates refer to that scene.
  const scene = createItemScene(item, tool.face, getPreference("seams", false));
  const { startDrag, draw, ...otherMembers } = tool.panoramaTool ?? {};
  const isCurrentGeometry = () =>
    panoramaViewer.scene.id === scene.id || (tool.keepsGeometry && panoramaViewer.scene.face === scene.face);
  panoramaViewer.tool = {
    ...otherMembers,
    startDrag: startDrag && ((...args) => isCurrentGeometry() && startDrag(...args)),
    draw(context, viewer) {
      drawOverlays(context, viewer, tool.getHighlightedPhotoId?.());
      if (viewer.scene.face === tool.face) draw?.(context, viewer);
    },
  };
  panoramaViewer.showScene(scene);
}
