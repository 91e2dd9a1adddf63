// The API's page, drawn from the endpoint's OpenAPI document.

import { call } from "./api.js";
import { byId, element, hint, notice } from "./dom.js";

let schemas;

const nameOf = (schema) => schema.$ref.split("/").at(-1);

const alternatives = (schema) => (schema.properties ? undefined : (schema.anyOf ?? schema.oneOf));

const valuesOf = (schema) => (typeof schema.additionalProperties === "object" ? schema.additionalProperties : undefined);

function typeOf(schema) {
  if (schema.$ref) return nameOf(schema);
  const values = "const" in schema ? [schema.const] : schema.enum;
  if (values) return values.map((value) => JSON.stringify(value)).join(" or ");
  if (alternatives(schema)) return alternatives(schema).map(typeOf).join(" or ");
  if (schema.items) return `list of (${typeOf(schema.items)})`;
  if (valuesOf(schema)) return `map to (${typeOf(valuesOf(schema))})`;
  return [schema.type ?? "any"].flat().join(" or ");
}

function objectsIn(schema) {
  if (schema.$ref) return [nameOf(schema)];
  return (alternatives(schema) ?? [schema.items ?? valuesOf(schema)]).filter(Boolean).flatMap(objectsIn);
}

function fieldsOf(name) {
  const { properties = {}, required = [] } = schemas[name];
  const fields = Object.entries(properties).map(([field, schema]) => {
    const about = typeOf(schema) + (required.includes(field) ? ", required" : "");
    return element("li", {}, element("code", {}, field), " ", hint(about), schema.description && element("p", {}, schema.description), objectsIn(schema).map(folded));
  });
  return element("ul", { class: "fields" }, fields);
}

function folded(name) {
  const about = schemas[name].description;
  return element("details", {}, element("summary", {}, name, " ", about && hint(about)), fieldsOf(name));
}

function body(title, owner) {
  const schema = owner?.content["application/json"]?.schema;
  return schema?.$ref ? [element("h3", {}, title), fieldsOf(nameOf(schema))] : [];
}

function route(path, method, operation) {
  const errors = Object.entries(operation.responses)
    .filter(([status]) => status !== "200")
    .flatMap(([status, response]) => [element("dt", {}, status), element("dd", {}, response.description)]);
  return element(
    "section",
    { class: "card route" },
    element(
      "div",
      { class: "heading" },
      element("h2", {}, `${method.toUpperCase()} ${path}`),
      operation.security?.length > 0 && element("span", { class: "badge warn" }, "needs a key"),
    ),
    element("p", {}, `${operation.summary}.`),
    body("Request", operation.requestBody),
    body("Response", operation.responses["200"]),
    errors.length > 0 && element("details", {}, element("summary", {}, "Errors"), element("dl", {}, errors)),
  );
}

try {
  const { components, paths } = JSON.parse(await call("openapi.json"));
  schemas = components.schemas;
  for (const [path, operations] of Object.entries(paths)) {
    for (const [method, operation] of Object.entries(operations)) byId("routes").append(route(path, method, operation));
  }
} catch (error) {
  byId("routes").append(notice("bad", error.message));
}
