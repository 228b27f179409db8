"use strict";
// No name reaches this script. It reads byte offsets and actions from the page's elements.
const cards = [...document.querySelectorAll(".finding")];
const progress = document.getElementById("progress");
const actionOf = (card) => card.querySelector("[type=radio]:checked")?.value ?? "";
const actions = () => cards.map(actionOf).join();
const memory = `oneflow-face review ${document.getElementById("findings").dataset.sha256}`;
let saved = "";

// A later sitting starts from the last save, which its own save would otherwise undo.
function restore() {
  localStorage.getItem(memory)?.split(",").forEach((action, at) => {
    for (const input of cards[at].querySelectorAll("[type=radio]")) {
      input.checked = input.value === action;
    }
  });
}

function showProgress() {
  const open = cards.filter((card) => !actionOf(card)).length;
  progress.textContent = `${open} undecided${actions() === saved ? "" : ", not saved"}`;
}

async function save() {
  const chosen = cards.map(actionOf);
  const packed = atob(document.getElementById("findings").textContent);
  const bytes = new Uint8Array(packed.length).map((_, at) => packed.charCodeAt(at));
  const unpacked = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const original = await new Response(unpacked).arrayBuffer();
  const parts = [];
  let done = 0;
  cards.forEach((card, at) => {
    parts.push(original.slice(done, Number(card.dataset.start)), chosen[at]);
    done = Number(card.dataset.stop);
  });
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([...parts, original.slice(done)], { type: "text/csv" }));
  link.download = "findings.csv";
  link.click();
  saved = chosen.join();
  document.getElementById("saved").hidden = false;
  showProgress();
  ifAllowed(() => localStorage.setItem(memory, saved));
}

function ifAllowed(useStorage) {
  try {
    useStorage();
  } catch {
    document.getElementById("forgets").hidden = false;
  }
}

function trySaving() {
  save().catch((error) => (progress.textContent = `This browser could not save: ${error}`));
}

function goTo(card) {
  card?.focus({ preventScroll: true });
  card?.scrollIntoView({ block: "nearest" });
}

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const key = event.key.toLowerCase();
  const at = cards.indexOf(event.target.closest(".finding"));
  const control = [...(cards[at]?.querySelectorAll("input") ?? [])].find(
    (input) => input.dataset.key === key,
  );
  if (key === "j") goTo(cards[at + 1]);
  else if (key === "k") goTo(cards[at - 1]);
  // A key that is held down must not decide findings that nobody has looked at.
  else if (event.repeat) return;
  else if (key === "s") trySaving();
  else if (control) {
    control.click();
    goTo(control.type === "radio" ? cards[at + 1] : cards[at]);
  } else return;
  event.preventDefault();
});
document.addEventListener("change", showProgress);
document.getElementById("save").addEventListener("click", trySaving);
window.addEventListener("beforeunload", (event) => {
  if (actions() !== saved) event.preventDefault();
});
ifAllowed(restore);
saved = actions();
showProgress();
