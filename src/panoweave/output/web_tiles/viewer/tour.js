// Entry point of an exported tour. Its level directories are numbered from coarse to fine, up to `maxLevel`.
import { Viewer } from "./viewer.js";

const container = document.querySelector("main");
const tour = JSON.parse(container.dataset.tour);
const getTileUrl = (s, level, x, y) =>
  tour.directory + tour.urlTemplate.replace(/%([lsxy])/g, (_, name) => ({ l: tour.maxLevel - level, s, x, y })[name]);

new Viewer(container, document.title).showScene({ ...tour, id: "tour", url: getTileUrl });
container.focus();
