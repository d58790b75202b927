// Chooses the page, polls its JSON routes, and shows a banner when they fail.

import { empty, link, muted } from "./components.js";
import { h, render } from "./dom.js";
import { homePage } from "./home.js";
import { poolPage } from "./pool.js";
import { runPage } from "./run.js";

const PAGES = { "/": homePage, "/run": runPage, "/pool": poolPage };
const PAUSE_MS = 1000;
const HIDDEN_PAUSE_MS = 30_000;
const TIMEOUT_MS = 60_000;

// A page has `parts` (its elements), `routes` (URLs by name) and `show(replies)`, which gets the replies
// by name. The page is shown once its first route has answered.
const page = PAGES[location.pathname](new URLSearchParams(location.search));
const main = document.querySelector("main");
const [mainRoute] = Object.keys(page.routes);
const replies = {};
const errors = {};

async function poll(name, url) {
  const reply = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS) }).catch(() => null);
  const body = await reply?.json().catch(() => null);
  errors[name] = body ? body.trouble : "the dashboard's server is not responding; is it still running?";
  if (body && reply.ok) {
    replies[name] = body;
  } else if (body && reply.status < 500) {
    replies[name] = errors[name] = null;
    if (name === mainRoute) showNotice("Not found", sentence(body.trouble), " ", link("/", "See all runs"));
  } else if (name === mainRoute && !replies[name]) {
    showNotice("Nothing to show yet", "The page will fill in by itself.");
  }
  if (replies[mainRoute]) {
    if (!main.contains(page.parts[0])) main.replaceChildren(...page.parts);
    page.show(replies);
  }
  showStatus(body?.cluster);
}

function showNotice(title, ...text) {
  if (main.contains(page.parts[0])) main.replaceChildren();
  render(main, h("section", { class: "card notice" }, h("h1", {}, title), empty(text)));
}

function showStatus(cluster) {
  const error = Object.values(errors).find(Boolean);
  const stale = Object.values(replies).some(Boolean) && "What you see may be out of date. ";
  const banner = error && h("p", {}, h("b", {}, stale), sentence(error), " Retrying.");
  render(document.querySelector("#error"), banner ?? null);
  const status = document.querySelector("#cluster");
  status.className = error ? "bad" : "good";
  if (cluster) render(status, cluster.name.replace(/^a /, ""), muted(cluster.rpc));
}

const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}`.replace(/([^.?])$/, "$1.");

function pause() {
  return new Promise((resolve) => {
    const signal = AbortSignal.timeout(document.hidden ? HIDDEN_PAUSE_MS : PAUSE_MS);
    signal.addEventListener("abort", resolve);
    document.addEventListener("visibilitychange", resolve, { signal });
  });
}

// Each route has its own loop, so that a long history never delays the run's state.
Object.entries(page.routes).forEach(async ([name, url]) => {
  for (;;) {
    await poll(name, url).catch(reportError);
    await pause();
  }
});
