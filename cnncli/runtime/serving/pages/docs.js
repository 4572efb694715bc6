// The OpenAPI description as a page, on which each route can be called.

import { byId, el, fill } from "../shared/dom.js";

const api = await (await fetch("openapi.json")).json();

const between = (parts, word) => parts.flatMap((part, index) => (index ? [word, ...part] : part));

/** Descriptions are Markdown, of which ours use only backticks. */
const prose = (text = "") => text.split("`").map((part, index) => (index % 2 ? el("code", {}, part) : part));

/** A schema's type in words, with links to the named ones. */
function typeOf(schema = {}) {
  const name = schema.$ref?.split("/").pop();
  if (name) return [el("a", { href: `#${name}` }, name)];
  if (schema.anyOf) return between(schema.anyOf.map(typeOf), " or ");
  if (schema.items) return ["list of (", ...typeOf(schema.items), ")"];
  if (schema.additionalProperties) return ["map to ", ...typeOf(schema.additionalProperties)];
  return [schema.type ?? "text"];
}

const row = (name, type, text) => el("tr", {}, el("th", {}, el("code", {}, name)), el("td", {}, type), el("td.muted", {}, prose(text)));

function responseRow([status, { content, description }]) {
  return row(status, typeOf(Object.values(content ?? {})[0]?.schema), description);
}

function trial(method, path, takesFiles) {
  const files = takesFiles && el("input", { type: "file", multiple: true, "aria-label": "Images" });
  const output = el("pre", { hidden: true, role: "status" });
  async function send() {
    const body = files ? new FormData() : undefined;
    for (const file of files?.files ?? []) body.append("file", file);
    try {
      const response = await fetch(path.slice(1), { method, body });
      const isJson = response.headers.get("content-type")?.includes("json");
      output.textContent = `${response.status}\n${isJson ? JSON.stringify(await response.json(), null, 2) : await response.text()}`;
    } catch {
      output.textContent = "The server does not answer.";
    }
    output.hidden = false;
  }
  return [el("div.controls", {}, files, el("button", { onclick: send }, "Send")), output];
}

function route(path, method, { description, requestBody, responses, security = api.security }) {
  const token = security?.length ? '-H "Authorization: Bearer $CNN_TOKEN" ' : "";
  return el("section.panel", { "aria-label": `${method} ${path}` },
    el("h2", {}, el("span.method", {}, method), path),
    el("p", {}, prose(description)),
    requestBody && el("p", {}, prose(requestBody.description)),
    el("pre", {}, `curl ${token}${requestBody ? "-F file=@photo.jpg " : ""}${new URL(path.slice(1), location)}`),
    el("table", {}, Object.entries(responses).sort().map(responseRow)),
    trial(method, path, requestBody));
}

function record([name, { properties }]) {
  const rows = Object.entries(properties).map(([field, schema]) => row(field, typeOf(schema), schema.description));
  return el("section.panel", { id: name }, el("h2", {}, name), el("table", {}, rows));
}

const routes = Object.entries(api.paths).flatMap(([path, methods]) =>
  Object.entries(methods).map(([method, operation]) => route(path, method.toUpperCase(), operation)));
fill(byId("docs"), el("h1", {}, "Routes"), routes, el("h1", {}, "Records"), Object.entries(api.components.schemas).map(record));
