// The editor of questions. What has not been edited is sent exactly as the model lists it.

import { asText, byId, element, hint } from "./dom.js";

const TYPES = { choice: "Choice", score: "Score", noul: "Yes or no" };
const CRITERIA_LABELS = {
  choice: "Options, one on each line, as name or name: description",
  score: "Levels, one on each line, lowest first",
};

let editors = [];
let fieldCount = 0;
let isEdited = false;

export const hasEdits = () => isEdited;

const oneLine = (content) => asText(content).replace(/\s+/g, " ").trim();

// Maps the line that shows each option or level to what it stands for.
function linesOf({ type, criteria }) {
  if (type === "score") return new Map(criteria.map((level) => [oneLine(level), level]));
  const options = type === "choice" ? [...criteria] : [];
  return new Map(options.map(([name, about]) => [oneLine(about ? `${name}: ${asText(about)}` : name), [name, about]]));
}

function optionIn(line) {
  const [name, ...rest] = line.split(": ");
  return [name.trim(), rest.join(": ").trim() || null];
}

function labelled(text, control) {
  control.id = `field-${++fieldCount}`;
  return element("div", {}, element("label", { for: control.id }, text), control);
}

class Editor {
  constructor(id, question) {
    this.original = question;
    this.lines = linesOf(question);
    this.id = element("input", { value: id });
    this.type = element("select", {}, Object.entries(TYPES).map(([value, text]) => new Option(text, value)));
    this.type.value = question.type;
    this.instructions = element("textarea", { rows: 2, dir: "auto" }, asText(question.instructions ?? ""));
    this.criteria = element("textarea", { rows: 4, dir: "auto" }, [...this.lines.keys()].join("\n"));
    this.untouched = { instructions: this.instructions.value, criteria: this.criteria.value };

    this.summary = element("summary");
    this.criteriaField = labelled("", this.criteria);
    const remove = element("button", { type: "button" }, "Remove");
    remove.addEventListener("click", () => this.remove());
    this.node = element(
      "details",
      { class: "question" },
      this.summary,
      element("div", { class: "pair" }, labelled("Id", this.id), labelled("Type", this.type)),
      labelled("Question", this.instructions),
      this.criteriaField,
      element("div", { class: "actions" }, remove),
    );
    this.node.addEventListener("input", () => {
      isEdited = true;
      this.update();
    });
    this.update();
  }

  update() {
    this.summary.replaceChildren(element("b", {}, this.id.value), " ", hint(this.instructions.value));
    this.criteriaField.hidden = this.type.value === "noul";
    this.criteriaField.firstChild.textContent = CRITERIA_LABELS[this.type.value] ?? "";
  }

  remove() {
    isEdited = true;
    editors = editors.filter((editor) => editor !== this);
    this.node.remove();
    byId("add").focus();
  }

  editedCriteria() {
    const type = this.type.value;
    const isSameType = type === this.original.type;
    if (type === "noul") return isSameType ? this.original.criteria : null;
    if (isSameType && this.criteria.value && this.criteria.value === this.untouched.criteria) {
      return this.original.criteria;
    }
    const lines = this.criteria.value.split("\n").map(oneLine).filter(Boolean);
    if (!lines.length) throw new Error(`The question "${this.id.value}" needs options. Write one on each line.`);
    const known = isSameType ? this.lines : new Map();
    if (type === "score") return lines.map((line) => known.get(line) ?? line);
    return withoutRepeats(lines.map((line) => known.get(line) ?? optionIn(line)), "options are called");
  }

  question() {
    if (!this.id.value) throw new Error("A question has no id. Give it one.");
    const text = this.instructions.value;
    const instructions = text === this.untouched.instructions ? this.original.instructions : text;
    const criteria = this.editedCriteria();
    if (!(instructions || criteria)) throw new Error(`The question "${this.id.value}" is empty. Write it, or remove it.`);
    return { type: this.type.value, ...(instructions && { instructions }), ...(criteria && { criteria }) };
  }
}

function withoutRepeats(pairs, what) {
  const names = pairs.map(([name]) => name);
  const repeated = names.find((name, place) => names.indexOf(name) !== place);
  if (repeated !== undefined) throw new Error(`Two ${what} "${repeated}". Rename one.`);
  return new Map(pairs);
}

export function showQuestions(questions) {
  editors = [...questions].map(([id, question]) => new Editor(id, Object.fromEntries(question)));
  byId("questions").replaceChildren(...editors.map((editor) => editor.node));
  if (!editors.length) addQuestion();
  isEdited = false;
}

export function addQuestion() {
  let number = editors.length + 1;
  while (editors.some((editor) => editor.id.value === `question_${number}`)) number += 1;
  const editor = new Editor(`question_${number}`, { type: "noul" });
  editors.push(editor);
  byId("questions").append(editor.node);
  editor.node.open = true;
  return editor;
}

export function editedQuestions() {
  if (!editors.length) throw new Error("Add a question first.");
  return withoutRepeats(editors.map((editor) => [editor.id.value, editor.question()]), "questions have the id");
}
