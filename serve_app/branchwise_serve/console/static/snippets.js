// A request as curl and as Python. The key is read from the environment, and never written out.

const root = () => new URL(".", location.href).href.replace(/\/$/, "");

const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export function asCurl(request, needsKey) {
  return [
    `curl -s ${shellWord(`${root()}/v1/systemone`)} -H 'Content-Type: application/json'`,
    ...(needsKey ? ['-H "Authorization: Bearer $BRANCHWISE_API_KEY"'] : []),
    `-d ${shellWord(JSON.stringify(request))}`,
  ].join(" \\\n  ");
}

function python(value) {
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (Array.isArray(value)) return `[${value.map(python).join(", ")}]`;
  if (typeof value !== "object") return JSON.stringify(value);
  return `{${Object.entries(value).map(([key, item]) => `${python(key)}: ${python(item)}`).join(", ")}}`;
}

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
    ...Object.entries(request.questions).map(([id, question]) => `        ${python(id)}: ${python(question)},`),
    "    },",
    ")",
    "print(response.answers)",
  ].join("\n");
}
