// Form fields for the options, generated from the server's control descriptions.
import { emitEvent, getPreference, savePreference, store, submitEdit } from "../store.js";
import { capitalizeText, createField, createHint, h } from "./dom.js";

const UNITS = { DEGREES: "°", PIXELS: " px", MM: " mm" };
const SLIDER_METAVAR = "0..1";

/** Create a field for each option that `predicate` accepts. `onChange` receives an object of new values. */
export function createOptionFields(predicate, values, onChange, ownerName = "") {
  return store.setup.controls.filter(predicate).map((control) => {
    const input = createInput(control, values[control.name]);
    Object.assign(input, { id: `option-${control.name}`, name: ownerName });
    input.onchange = async () => {
      if (input.reportValidity() && !(await onChange({ [control.name]: readInputValue(control, input) }))) emitEvent();
    };
    const unit = UNITS[control.metavar] ? ` (${UNITS[control.metavar].trim()})` : "";
    const label = control.label + unit;
    const field = createField(label, input, { title: capitalizeText(control.description) });
    field.append(...Object.values(control.disabledChoices ?? {}).map((reason) => createHint(reason)));
    return field;
  });
}

export const setItemOptions = (item, options) => submitEdit("SetOptions", { itemId: item.id, options });

export const createItemFields = (item, predicate) =>
  createOptionFields(predicate, item.options, (options) => setItemOptions(item, options), `item-${item.id}`);

export const matchNames =
  (...names) =>
  (control) =>
    names.includes(control.name);

/** Create a details element whose open state persists across renders. */
export function createCollapsible(title, ...children) {
  const details = h(
    "details",
    { open: getPreference(title, false) },
    h("summary", { id: title.replaceAll(" ", "-") }, title),
    children,
  );
  details.ontoggle = () => savePreference(title, details.open);
  return details;
}

function createInput(
  { widget: widgetType, choices, disabledChoices = {}, metavar, min, max, step, default: defaultValue },
  value,
) {
  if (metavar === SLIDER_METAVAR) return h("input", { type: "range", min, max, step: 0.05, value: value ?? 0 });
  if (widgetType === "switch") return h("input", { type: "checkbox", checked: value });
  if (widgetType === "choice") {
    return h(
      "select",
      {},
      choices.map((choice) =>
        h(
          "option",
          { value: choice, selected: choice === value, disabled: choice in disabledChoices },
          capitalizeText(choice),
        ),
      ),
    );
  }
  return h("input", {
    type: "number",
    min: min ?? "",
    max: max ?? "",
    step,
    value: value ?? "",
    placeholder: defaultValue ?? "Auto",
  });
}

function readInputValue(control, input) {
  if (control.widget === "switch") return input.checked;
  if (control.widget === "choice") return input.value;
  return input.value === "" ? control.default : input.valueAsNumber;
}
