// Calls to the endpoint. Paths are relative, so that the console also works under a prefix.

import { stringify } from "./json.js";

export class KeyRefused extends Error {}

const READING_SECONDS = 10;
const ASKING_SECONDS = 120;

let key = "";

export const hasKey = () => key !== "";

export function useKey(given) {
  key = given;
}

function describeFault({ loc: [, field, ...rest], msg }) {
  // After a question's id comes its type, which the caller never wrote there.
  const place = field === "questions" && rest.length ? [`The question "${rest[0]}"`, ...rest.slice(2)].join(", ") : field;
  return `${place ?? "The request"}: ${msg}`;
}

function describe(status, text) {
  let detail;
  try {
    ({ detail } = JSON.parse(text));
  } catch {
    // A proxy's own error page.
  }
  if (Array.isArray(detail)) return detail.map(describeFault).join("; ");
  if (!detail?.message) return `The endpoint cannot be reached. A proxy answered with status ${status}.`;
  // SDKs need the type of error at the start of the message, and people do not.
  return detail.message.replace(/^max_tokens_exceeded: (.)/, (_, first) => first.toUpperCase());
}

// Returns the reply's text. Aborting `controller` cancels the call, which then throws the given reason.
export async function call(path, body, controller = new AbortController()) {
  if (/[^\x20-\x7e]/.test(key)) throw new KeyRefused(); // no header can hold it
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  // A trial is not live traffic, so no model may learn from it.
  const posting = { "Content-Type": "application/json", "x-branchwise-log": "false" };
  const options = body ? { method: "POST", body: stringify(body), headers: { ...headers, ...posting } } : { headers };
  const seconds = body ? ASKING_SECONDS : READING_SECONDS;
  const timer = setTimeout(() => controller.abort(new Error(`The endpoint did not answer in ${seconds} seconds.`)), 1000 * seconds);
  let response, text;
  try {
    response = await fetch(path, { ...options, signal: controller.signal });
    text = await response.text();
  } catch {
    throw controller.signal.reason ?? new Error("The endpoint cannot be reached.");
  } finally {
    clearTimeout(timer);
  }
  if (response.status === 401) throw new KeyRefused();
  if (!response.ok || response.headers.get("content-type")?.startsWith("text/html")) throw new Error(describe(response.status, text));
  return text;
}
