// Calls to the endpoint. Paths are relative, so that the console also works under a prefix.

export class KeyRefused extends Error {}

let key = "";

export const hasKey = () => key !== "";

export function useKey(given) {
  key = given;
}

function describe(status, text) {
  let detail;
  try {
    ({ detail } = JSON.parse(text));
  } catch {
    // A proxy's own error page.
  }
  if (Array.isArray(detail)) {
    return detail.map((fault) => `${fault.loc.slice(1).join(".") || "The request"}: ${fault.msg.replace("Value error, ", "")}`).join(" ");
  }
  return detail?.message ?? `The endpoint answered with status ${status}.`;
}

export async function call(path, body) {
  if (/[^\x20-\x7e]/.test(key)) throw new KeyRefused(); // no header can hold it
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  // A trial is not live traffic, so no model may learn from it.
  const posting = { "Content-Type": "application/json", "x-branchwise-log": "false" };
  const options = body
    ? { method: "POST", body: JSON.stringify(body), headers: { ...headers, ...posting } }
    : { headers, signal: AbortSignal.timeout(10_000) };
  let response, text;
  try {
    response = await fetch(path, options);
    text = await response.text();
  } catch {
    throw new Error("The endpoint cannot be reached.");
  }
  if (response.status === 401) throw new KeyRefused();
  if (!response.ok) throw new Error(describe(response.status, text));
  return response.headers.get("content-type") === "application/json" ? JSON.parse(text) : text;
}
