const all = (selector, within = document) => [...within.querySelectorAll(selector)];

// Ages are worked out when the page is opened, so a site that nobody rebuilds still shows how stale a table is.
const words = new Intl.RelativeTimeFormat("en");
function age(time) {
  const seconds = (Date.now() - Date.parse(time)) / 1000;
  const [unit, size] = [["day", 86400], ["hour", 3600], ["minute", 60]].find(([, size]) => seconds >= size) ?? [];
  return unit ? words.format(-Math.floor(seconds / size), unit) : "just now";
}
for (const time of all(".age time")) time.textContent = age(time.dateTime);

const latest = window.latestTimes?.[document.querySelector("[data-table]")?.dataset.table];
for (const item of all("[data-latest]")) {
  const time = latest?.[item.dataset.latest];
  if (time) item.textContent = `${new Date(time).toISOString().slice(0, 16).replace("T", " ")} UTC (${age(time)})`;
}

// The filters live in the address, so they survive a reload and Back, and can be sent to someone.
const box = document.querySelector("input[type=search]");
const only = document.querySelector("#failed-only");
const items = all("[data-name]");

function filter() {
  const text = box?.value.trim() ?? "";
  for (const item of items) {
    const {name, first, last} = item.dataset; // a page of older results matches any date between its ends
    const matches = name.toLowerCase().includes(text.toLowerCase()) || (first <= text && text <= last);
    item.hidden = !matches || Boolean(only?.checked && item.classList.contains("fine"));
  }
  for (const group of all("[data-group]")) group.hidden = all("[data-name]", group).every((item) => item.hidden);
  const note = document.querySelector(".no-match");
  note.hidden = !(text || only?.checked) || items.some((item) => !item.hidden);
  note.textContent = !text ? "Nothing here has a problem." : `Nothing here ${only?.checked ? "with a problem " : ""}matches “${text}”.`;
}

function remember() {
  const address = new URL(location.href);
  address.search = new URLSearchParams({...(box?.value && {q: box.value}), ...(only?.checked && {only: "problems"})});
  try {
    history.replaceState(null, "", address);
  } catch {} // a page inside a notebook has no address of its own
}

function restore() {
  const saved = new URLSearchParams(location.search);
  if (box) box.value = saved.get("q") ?? "";
  if (only) only.checked = saved.has("only");
  filter();
}

for (const control of [box, only]) control?.addEventListener("input", () => (filter(), remember()));
restore();
addEventListener("pageshow", restore); // after Back, a browser may have filled the controls in by itself

if (box) {
  box.hidden = false;
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || !box.value.trim()) return;
    const shown = items.filter((item) => !item.hidden);
    const best = shown.find((item) => item.dataset.name.toLowerCase() === box.value.trim().toLowerCase()) ?? shown[0];
    best?.querySelector("a[href]")?.click();
  });
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === box) return;
    event.preventDefault();
    box.select();
    box.focus();
  });
}
