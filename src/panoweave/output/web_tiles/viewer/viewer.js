// A viewer of planar and spherical scenes that loads only the visible tiles.
import { FlatCamera, SphereCamera } from "./cameras.js";
import { installGestureHandlers } from "./gestures.js";
import { TileLayer } from "./tiles.js";

const getGeometryKey = ({ sphere, size, pitches, origin }) => String([sphere, size, pitches, origin]);

export class Viewer {
  /**
   * Optional members: `cursor`, `keepsOrigin`, `click(point, viewer)`, `draw(context, viewer)` and `startDrag(point, event, viewer)`,
   * which captures a drag by returning `{ move(point), end(isClick), cancel() }`.
   */
  tool = {};
  hoverPoint = null; // the image point under the pointer
  #currentLayer;
  #pendingLayer;
  #frameRequestId;
  #canvas = document.createElement("canvas");
  #zoomLevelButton = this.#createButton("", "Full resolution (1)", () => this.zoom(1 / this.camera.scale));

  constructor(element, label, margin = 0) {
    Object.assign(this, { element, margin });
    Object.assign(element, { tabIndex: 0, role: "application", ariaLabel: `${label}. Arrow keys pan, + and − zoom.` });
    element.classList.add("viewer");
    const buttons = Object.assign(document.createElement("div"), { className: "zoom" });
    buttons.append(
      this.#createButton("−", "Zoom out (−)", () => this.zoom(1 / 1.5)),
      this.#zoomLevelButton,
      this.#createButton("+", "Zoom in (+)", () => this.zoom(1.5)),
      this.#createButton("Fit", "Reset view (0)", () => this.camera.resetView()),
    );
    if (document.fullscreenEnabled) {
      const toggleFullscreen = () =>
        document.fullscreenElement ? document.exitFullscreen() : element.requestFullscreen();
      buttons.append(
        Object.assign(this.#createButton("", "Full screen", toggleFullscreen), { className: "fullscreen" }),
      );
    }
    element.append(this.#canvas, buttons);
    new ResizeObserver(() => this.redraw()).observe(element);
    installGestureHandlers(this);
  }

  get scene() {
    return this.#currentLayer?.scene;
  }

  get camera() {
    return this.#currentLayer?.camera;
  }

  get center() {
    return this.camera.viewportSize.map((side) => side / 2);
  }

  /**
   * Display `scene`, identified by `id`. The previous scene stays until it loads, unless `subjectId` differs.
   * A zoomed view of the same `face` is kept. If the tool `keepsOrigin`, so is a fitted one.
   */
  showScene(scene) {
    if (scene.id === (this.#pendingLayer ?? this.#currentLayer)?.scene.id) return this.redraw();
    this.#pendingLayer?.remove();
    if (scene.subjectId !== this.scene?.subjectId) {
      this.#currentLayer?.remove();
      this.#currentLayer = null;
    }
    this.#pendingLayer = new TileLayer(scene, this.#selectCamera(scene), () => this.redraw());
    this.#renderFrame();
  }

  #selectCamera(scene) {
    const { scene: previousScene, camera: previousCamera } = this;
    if (previousScene && getGeometryKey(scene) === getGeometryKey(previousScene)) return previousCamera;
    if (scene.sphere) return new SphereCamera(scene, previousCamera);
    const camera = new FlatCamera(scene, this.margin);
    if (!scene.origin || scene.face !== previousScene?.face) return camera;
    if (this.tool.keepsOrigin) camera.adoptView(previousCamera);
    else if (previousCamera.isZoomed) {
      camera.adoptView(previousCamera);
      camera.isPinned = false;
      scene.convertPoint?.(previousScene, previousCamera.center).then((center) => {
        if (center) camera.center = center;
        this.redraw();
      });
    }
    return camera;
  }

  /** Center `point` of the scene that is displayed or loading, at `scale` or above. */
  zoomToPoint(point, scale) {
    const { camera } = this.#pendingLayer ?? this.#currentLayer;
    Object.assign(camera, { center: point, scale: Math.max(scale, camera.scale), isFitted: false, isPinned: false });
    this.redraw();
  }

  zoom(factor, screenPoint = this.center) {
    this.camera.zoom(factor, screenPoint);
  }

  redraw() {
    this.#frameRequestId ??= requestAnimationFrame(() => {
      this.#frameRequestId = null;
      this.#renderFrame();
    });
  }

  #renderFrame() {
    const { element } = this;
    const viewportSize = [element.clientWidth, element.clientHeight];
    if (!viewportSize[0] || !viewportSize[1]) return;
    const updateLayer = (layer) => {
      layer?.camera.constrainToViewport(viewportSize);
      layer?.update();
    };
    updateLayer(this.#pendingLayer);
    // With an unchanged zoomed camera, wait for the final tiles so that coarse tiles do not flash in between.
    const readyStates =
      this.#pendingLayer?.camera === this.camera && !this.camera?.isFitted ? ["sharp"] : ["coarse", "sharp"];
    if (this.#pendingLayer && (!this.#currentLayer || readyStates.includes(this.#pendingLayer.state))) {
      this.#currentLayer?.remove();
      [this.#currentLayer, this.#pendingLayer] = [this.#pendingLayer, null];
      element.prepend(this.#currentLayer.element);
    }
    if (!this.#currentLayer) return;
    updateLayer(this.#currentLayer);
    Object.assign(element.dataset, {
      scene: this.scene.id,
      state: this.#pendingLayer ? "loading" : this.#currentLayer.state,
    });
    element.style.cursor = this.tool.cursor ?? "";
    element.classList.toggle("clickable", Boolean(this.tool.click));
    this.#zoomLevelButton.textContent = `${Math.round(100 * this.camera.scale)}%`;
    this.#drawTool(viewportSize);
  }

  #drawTool(viewportSize) {
    this.#canvas.hidden = !this.tool.draw;
    if (!this.tool.draw) return;
    [this.#canvas.width, this.#canvas.height] = viewportSize.map((side) => Math.round(side * devicePixelRatio));
    const context = this.#canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    this.tool.draw(context, this);
  }

  #createButton(textContent, title, action) {
    const onclick = () => {
      if (this.camera) action();
      this.redraw();
    };
    return Object.assign(document.createElement("button"), { textContent, title, ariaLabel: title, onclick });
  }
}
