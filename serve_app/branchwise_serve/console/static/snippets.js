// A request as curl and as Python. The key is read from the environment, and never written out.

import { stringify } from "./json.js";

const root = () => new URL(".", location.href).href.replace(/\/$/, "");

const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

// The body goes on standard input, since an argument holds only 128 KiB. It is one line, so it cannot end itself.
export function asCurl(request, needsKey) {
  return [
    `curl -s ${shellWord(`${root()}/v1/systemone`)} -H 'Content-Type: application/json'`,
    ...(needsKey ? ['-H "Authorization: Bearer $BRANCHWISE_API_KEY"'] : []),
    `--data-binary @- <<'JSON'\n${stringify(request)}\nJSON\n`,
  ].join(" \\\n  ");
}

const python = (value) => stringify(value, { true: "True", false: "False", null: "None" });

export function asPython(request, needsKey) {
  const key = needsKey ? 'os.environ["BRANCHWISE_API_KEY"]' : '"local"';
  return [
    ...(needsKey ? ["import os", ""] : []),
    "from typesafe_sdk import TypeSafeClient  # pip install typesafe-sdk",
    "",
    `client = TypeSafeClient(base_url=${python(root())}, api_key=${key})`,
    "response = client.system_one(",
    `    model=${python(request.model)},`,
    `    state=${python(request.state)},`,
    "    questions={",
    ...[...request.questions].map(([id, question]) => `        ${python(id)}: ${python(question)},`),
    "    },",
    ...(request.x_explain ? ['    extra_body={"x_explain": True},'] : []),
    ")",
    // The SDK's own objects leave out the fields that start with x_.
    request.x_explain ? 'print(response.raw_http_response.json()["answers"])' : "print(response.answers)",
  ].join("\n");
}
