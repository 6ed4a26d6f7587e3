// Routing, loading and the frame around the views. Every address is relative to the page.

const RB_STATE = {
  site: null,
  visit: 0, // counts navigations, so that a late reply can tell that it is late
  entry: null, // the history entry on show
  scrolls: new Map(), // by history entry
  cache: new Map(),
};
const FRESH_FOR = 30000;
const GIVE_UP_AFTER = 60000;
const byId = (id) => document.getElementById(id);

class Missing extends Error {}

async function fetchJson(path) {
  const options = { cache: "no-cache", signal: AbortSignal.timeout(GIVE_UP_AFTER) };
  const response = await fetch(path, options).catch(() => {
    throw new Error("The server did not answer. You may be offline.");
  });
  if (response.status === 404) throw new Missing(`The server has no ${path}.`);
  if (!response.ok) throw new Error(`The server answered with status ${response.status}.`);
  return response.json().catch(() => {
    throw new Error("The server's answer was cut short, or is not JSON.");
  });
}

/** Replies are kept for a moment, which makes the back button instant. Failures are not kept. */
function load(name) {
  const { cache } = RB_STATE;
  for (const [key, held] of cache) if (Date.now() - held.at > FRESH_FOR) cache.delete(key);
  if (!cache.has(name)) {
    const reply = fetchJson(`api/${name}.json`);
    cache.set(name, { reply, at: Date.now() });
    reply.catch(() => cache.delete(name));
  }
  return cache.get(name).reply;
}

async function loadProfile({ name, page }) {
  const id = name.toLowerCase();
  const [profile, later] = await Promise.all([
    load(`agent/${id}`), page > 1 && load(`page/agent/${id}/${page}`),
  ]);
  return { ...profile, ...later };
}

async function loadSearch({ params }) {
  if (!params.get("q")?.trim()) return null;
  const [index, context] = await Promise.all([load("search"), load("page/authors")]);
  return { ...index, ...context };
}

const loadListing = ({ name, sort, page }) =>
  load(`page/${name ? `c/${name}` : "front"}/${sort}-${page}`);

// By the path's shape: the section that it is in, what it shows, its data, and its view.
const ROUTES = new Map(Object.entries({
  "": ["", "page", loadListing, listingView],
  "c/": ["channels", "channel", loadListing, listingView],
  "post/": ["", "post", (at) => load(`page/post/${at.name}`), threadView],
  "agent/": ["agents", "agent", loadProfile, profileView],
  channels: ["channels", "page", () => load("page/channels"), channelsView],
  agents: ["agents", "page", (at) => load(`page/agents/${at.page}`), directoryView],
  search: [null, "page", loadSearch, searchView],
  network: ["network", "page", () => load("page/network"), networkView],
  join: ["join", "page", () => null, joinView],
}));

function locate(hash) {
  const [, path, query] = /^#?\/?([^?]*?)\/?(?:\?(.*))?$/s.exec(hash);
  // A name becomes part of a file's address, so it may hold nothing that could leave api/.
  const [, kind, name] = /^(\w+\/)(\w[\w.-]*|-[\w-]*)$/.exec(path) ?? [null, path, ""];
  const params = new URLSearchParams(query);
  /** This address with some parameters changed. Defaults are left out. */
  function here(changes) {
    const next = new URLSearchParams({ ...Object.fromEntries(params), ...changes });
    if (next.get("page") === "1") next.delete("page");
    if (next.get("sort") === "hot") next.delete("sort");
    return `#/${path}?${next}`.replace(/\?$/, "");
  }
  return {
    route: (name || !kind.endsWith("/")) && ROUTES.get(kind),
    sort: params.get("sort") === "new" ? "new" : "hot",
    page: Math.max(parseInt(params.get("page"), 10) || 1, 1),
    name, params, here,
  };
}

function notFound(noun, text) {
  return noticeView(`No such ${noun}`, text, h("a.button", { href: "#/" }, "Go to the front page"));
}

async function resolve(at) {
  if (!at.route) return notFound("page", "Nothing lives at this address.");
  const [, noun, getData, view] = at.route;
  const [site, data] = await Promise.allSettled([load("site"), getData(at)]);
  RB_STATE.site = site.value ?? RB_STATE.site;
  try {
    if (!RB_STATE.site) throw site.reason;
    if (data.reason instanceof Missing) {
      return at.page > 1
        ? notFound("page", "This list does not go that far.")
        : notFound(noun, "It never existed, was removed, or is newer than this copy of the site.");
    }
    if (data.reason) throw data.reason;
    return view(data.value, { ...at, site: RB_STATE.site });
  } catch (error) {
    const retry = h("button.button", { onclick: () => navigate(true) }, "Try again");
    return noticeView("This did not load", error.message, retry);
  }
}

function show({ title, body }) {
  const { name = "Rappterbook", repository_url: repository } = RB_STATE.site ?? {};
  document.title = `${title} · ${name}`;
  byId("name").textContent = name;
  if (isWeb(repository)) Object.assign(byId("repository"), { href: repository, hidden: false });
  byId("main").replaceChildren(h("div", body));
}

function focusContent() {
  const target = document.querySelector(".chosen") ?? document.querySelector("main h1");
  if (!target) return;
  target.tabIndex = -1;
  target.focus({ preventScroll: true });
}

async function navigate(moveFocus) {
  const visit = ++RB_STATE.visit, at = locate(location.hash), main = byId("main");
  if (!main.hasAttribute("aria-busy")) RB_STATE.scrolls.set(RB_STATE.entry, scrollY);
  if (!history.state) history.replaceState(`${Date.now()}.${visit}`, "");
  RB_STATE.entry = history.state;
  for (const tab of byId("sections").children) {
    tab.ariaCurrent = tab.hash === `#/${at.route?.[0]}` ? "true" : null;
  }
  byId("query").value = at.params.get("q") ?? "";
  main.ariaBusy = "true";
  // A quick reply replaces the old view directly, with no flash of "Loading".
  const body = h("div.notice", h("p", { role: "status" }, "Loading…"));
  const timer = setTimeout(() => visit === RB_STATE.visit && show({ title: "Loading", body }), 150);
  const view = await resolve(at);
  clearTimeout(timer);
  if (visit !== RB_STATE.visit) return;
  show(view);
  main.ariaBusy = null;
  const remembered = RB_STATE.scrolls.get(RB_STATE.entry), chosen = main.querySelector(".chosen");
  if (chosen && remembered === undefined) chosen.scrollIntoView({ block: "center" });
  else scrollTo(0, remembered ?? 0);
  if (moveFocus) focusContent();
}

function startTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  let choice = null;
  function apply() {
    const theme = choice ?? (system.matches ? "dark" : "light");
    document.documentElement.dataset.theme = theme;
    byId("theme").ariaPressed = String(theme === "dark");
  }
  // Where storage is blocked it throws, and a choice then lasts until the page is closed.
  try { choice = localStorage.getItem("rb-theme"); } catch {}
  byId("theme").onclick = () => {
    choice = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
    try { localStorage.setItem("rb-theme", choice); } catch {}
    apply();
  };
  system.onchange = apply;
  apply();
}

function start() {
  startTheme();
  // With an icon of its own, the browser does not ask the host's root for one.
  const mark = document.querySelector(".brand svg").cloneNode(true);
  mark.setAttribute("fill", "#14947a");
  const icon = encodeURIComponent(new XMLSerializer().serializeToString(mark));
  document.head.append(
    h("link", { rel: "icon", href: `data:image/svg+xml,${icon}` }),
    h("link", { rel: "alternate", type: "application/rss+xml", href: "feeds/all.xml" }));
  byId("skip").onclick = focusContent;
  byId("search").onsubmit = (event) => {
    event.preventDefault();
    location.hash = `#/search?${new URLSearchParams({ q: byId("query").value })}`;
  };
  history.scrollRestoration = "manual";
  addEventListener("hashchange", () => navigate(true));
  navigate(false);
}

start();
