// Every page works without this. It adds the theme's switch, live updates, shorter URLs, and a
// guard against double clicks.
"use strict";

const EVERY = 2000; // milliseconds between two looks for news
const root = document.documentElement;

root.classList.add("scripts");
try {
  root.dataset.theme = localStorage.getItem("theme") ?? "";
} catch {
  // Storage is switched off, so the system's theme holds.
}

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const chosen = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  root.dataset.theme = chosen === system ? "" : chosen;
  localStorage.setItem("theme", root.dataset.theme);
}

async function parsed(reply) {
  return new DOMParser().parseFromString(await reply.text(), "text/html");
}

// Nothing moves under a keyboard's focus, or under text that is being copied.
function inUse(part) {
  const selection = getSelection();
  const selected = !selection.isCollapsed && part.contains(selection.anchorNode);
  return selected || part.querySelector(":focus-visible, :active") !== null;
}

async function update() {
  const marked = document.querySelector("[data-seen]");
  const headers = marked ? { "Exeat-Seen": marked.dataset.seen } : {};
  const reply = await fetch(location.href, { headers, signal: AbortSignal.timeout(30000) });
  if (reply.redirected) return location.reload(); // the sign-in has ended
  if (!reply.ok) throw new Error(reply.statusText);
  if (reply.status === 204) {
    marked.dataset.seen = reply.headers.get("Exeat-Seen");
    return;
  }
  const page = await parsed(reply);
  for (const part of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(part.id);
    if (fresh && !inUse(part) && !part.isEqualNode(fresh)) {
      const scrolled = part.querySelector(".scroll")?.scrollLeft;
      part.replaceWith(fresh);
      if (scrolled) fresh.querySelector(".scroll")?.scrollTo(scrolled, 0);
    }
  }
}

function keepLive(button) {
  let wanted = true;
  const say = (state) => (button.textContent = button.dataset.state = state);
  button.addEventListener("click", () => {
    wanted = !wanted;
    button.setAttribute("aria-pressed", wanted);
    say(wanted ? "Live" : "Paused");
  });
  async function look() {
    if (wanted && !document.hidden) {
      const busy = [...document.querySelectorAll("[data-live]")].some(inUse);
      const state = busy ? "Paused" : await update().then(() => "Live", () => "Offline");
      if (wanted) say(state);
    }
    setTimeout(look, EVERY);
  }
  setTimeout(look, EVERY);
}

async function fill(part) {
  try {
    part.replaceWith((await parsed(await fetch(part.dataset.from))).getElementById(part.id) ?? "");
  } catch {
    part.firstElementChild.textContent = "This could not be loaded.";
  }
}

function dropEmptyFields({ formData }) {
  const filled = [...formData].filter(([, value]) => value !== "");
  for (const name of [...formData.keys()]) formData.delete(name);
  for (const [name, value] of filled) formData.append(name, value);
}

// A second click would act again, or on a button of the page that the first one opened.
document.addEventListener("click", (click) => {
  if (click.detail > 1 && click.target.closest("form[method=post] button")) click.preventDefault();
});

document.addEventListener("DOMContentLoaded", () => {
  document.getElementById("theme")?.addEventListener("click", switchTheme);
  document.querySelectorAll("#live").forEach(keepLive);
  document.querySelectorAll("[data-from]").forEach(fill);
  for (const form of document.querySelectorAll("form:not([method])")) {
    form.addEventListener("formdata", dropEmptyFields);
  }
});
