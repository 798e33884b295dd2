// Mouse, touch and keyboard input for a viewer and its tool.

const CLICK_TOLERANCE = 4; // screen pixels
const KEY_PAN_STEP = 60;
const ARROW_DIRECTIONS = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };

const computeDistance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);
const computeCentroid = (screenPoints) =>
  [0, 1].map((axis) => screenPoints.reduce((sum, screenPoint) => sum + screenPoint[axis], 0) / screenPoints.length);

/** The tool receives the primary button and single touches. Other buttons and two touches always move the view. */
export function installGestureHandlers(viewer) {
  const { element } = viewer;
  const pointers = new Map();
  let drag, clickPosition;

  const getScreenPoint = (event) => {
    const { left, top } = element.getBoundingClientRect();
    return [event.clientX - left, event.clientY - top];
  };
  const toImagePoint = (screenPoint) => viewer.camera.toImage?.(screenPoint);
  const addHandler = (type, handler) =>
    element.addEventListener(
      type,
      (event) => {
        if (!viewer.camera?.viewportSize || event.target.closest("button")) return;
        handler(event);
        viewer.redraw();
      },
      { passive: false },
    );

  addHandler("pointerdown", (event) => {
    element.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, getScreenPoint(event));
    drag?.cancel();
    clickPosition = pointers.size === 1 && event.button === 0 ? getScreenPoint(event) : null;
    drag = clickPosition && viewer.tool.startDrag?.(toImagePoint(clickPosition), event, viewer);
  });

  addHandler("pointermove", (event) => {
    const screenPoint = getScreenPoint(event);
    viewer.hoverPoint = toImagePoint(screenPoint);
    if (!pointers.has(event.pointerId)) return;
    const previousPoints = [...pointers.values()];
    const currentPoints = [...pointers.set(event.pointerId, screenPoint).values()];
    if (clickPosition && computeDistance(clickPosition, screenPoint) > CLICK_TOLERANCE) clickPosition = null;
    if (drag) return drag.move(toImagePoint(screenPoint));
    viewer.camera.pan(
      computeCentroid(currentPoints).map((coordinate, axis) => coordinate - computeCentroid(previousPoints)[axis]),
    );
    if (currentPoints.length === 2)
      viewer.zoom(
        computeDistance(...currentPoints) / computeDistance(...previousPoints) || 1,
        computeCentroid(currentPoints),
      );
  });

  for (const type of ["pointerup", "pointercancel"]) {
    addHandler(type, (event) => {
      if (!pointers.delete(event.pointerId)) return;
      if (type === "pointercancel") drag?.cancel();
      else if (drag) drag.end(Boolean(clickPosition));
      else if (clickPosition) viewer.tool.click?.(toImagePoint(clickPosition), viewer);
      drag = clickPosition = null;
    });
  }

  // In the capture phase, so that Escape cancels only the drag and reaches no other handler.
  const cancelDragOnEscape = (event) => {
    if (event.key !== "Escape" || !drag) return;
    event.stopImmediatePropagation();
    drag.cancel();
    drag = clickPosition = null;
    pointers.clear();
    viewer.redraw();
  };
  addEventListener("keydown", cancelDragOnEscape, { capture: true });

  addHandler("pointerleave", () => (viewer.hoverPoint = null));
  addHandler("contextmenu", (event) => viewer.tool.startDrag && event.preventDefault());
  addHandler("dblclick", (event) => viewer.tool.startDrag || viewer.zoom(2, getScreenPoint(event)));

  addHandler("wheel", (event) => {
    event.preventDefault();
    const pixels = event.deltaY * (event.deltaMode ? 30 : 1);
    viewer.zoom(2 ** (-pixels / (event.ctrlKey ? 100 : 300)), getScreenPoint(event)); // a trackpad pinch sets ctrlKey
  });

  addHandler("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const action = {
      "+": () => viewer.zoom(1.5),
      "=": () => viewer.zoom(1.5),
      "-": () => viewer.zoom(1 / 1.5),
      0: () => viewer.camera.resetView(),
      1: () => viewer.zoom(1 / viewer.camera.scale),
      Enter: () => viewer.tool.click?.(toImagePoint(viewer.center), viewer),
    }[event.key];
    if (event.key in ARROW_DIRECTIONS)
      viewer.camera.pan(
        ARROW_DIRECTIONS[event.key].map((direction) => direction * (event.shiftKey ? 2 : KEY_PAN_STEP)),
      );
    else if (action) action();
    else return;
    event.preventDefault();
  });
}
