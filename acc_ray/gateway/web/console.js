// Keeps a page live by fetching it again. Without this script, everything else still works.
const live = document.body.dataset.live;
const blocks = document.getElementById("blocks");
const keyOf = (node) => node.dataset.key || node.outerHTML;
let changedAt = 0;

// A form or a decision that is still there stays as it is, with what was typed into it.
function merge(shown, fresh) {
  const wanted = [...fresh.children];
  const keys = new Set(wanted.map(keyOf));
  for (const node of [...shown.children]) if (!keys.has(keyOf(node))) node.remove();
  wanted.forEach((node, place) => {
    const kept = [...shown.children].slice(place).find((each) => keyOf(each) === keyOf(node));
    if (kept !== shown.children[place] || !kept) shown.insertBefore(kept ?? node, shown.children[place] ?? null);
  });
  while (shown.children.length > wanted.length) shown.lastElementChild.remove();
}

const questions = () => [...blocks.querySelectorAll("section[data-key]")].map((each) => each.dataset.key).filter(Boolean);

async function refresh() {
  const isBusy = blocks.querySelector(".said .busy, .note.busy");
  setTimeout(async () => {
    try {
      if (!document.hidden && getSelection().isCollapsed) await load();
      document.getElementById("lost").hidden = true;
    } catch {
      document.getElementById("lost").hidden = false;
    }
    refresh();
  }, isBusy ? 200 : 1500);
}

async function load() {
  const response = await fetch(live);
  if (response.status === 401) return location.assign("./login");
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const [before, focused] = [questions(), document.activeElement.getAttribute("href")];
  merge(document.querySelector("nav"), page.querySelector("nav"));
  merge(blocks, page.getElementById("blocks"));
  if (before.some((key, place) => key !== questions()[place])) changedAt = Date.now();
  if (focused && document.activeElement === document.body) {
    [...document.links].find((link) => link.getAttribute("href") === focused)?.focus({ preventScroll: true });
  }
}

// A decision that has just moved under the pointer is not the one that was read.
document.addEventListener("submit", (event) => {
  if (Date.now() - changedAt < 700 && event.target.dataset.key?.startsWith("answer")) event.preventDefault();
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing && event.target.matches("textarea[name=message]")) {
    event.preventDefault();
    event.target.form.requestSubmit(event.target.form.querySelector("button[name]"));
  }
});

history.replaceState(null, "", location.href); // so that a reload sends no form again
if (live) refresh();
