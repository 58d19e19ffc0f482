// Ages are worked out when the page is opened, so a site that nobody rebuilds still shows how stale a table is.
const words = new Intl.RelativeTimeFormat("en");
for (const time of document.querySelectorAll(".age time")) {
  const seconds = (Date.now() - Date.parse(time.dateTime)) / 1000;
  const [unit, size] = [["day", 86400], ["hour", 3600], ["minute", 60]].find(([, size]) => seconds >= size) ?? [];
  time.textContent = unit ? words.format(-Math.floor(seconds / size), unit) : "just now";
}

for (const box of document.querySelectorAll("input[type=search]")) {
  box.hidden = false;
  box.addEventListener("input", () => {
    for (const item of document.querySelectorAll("[data-name]")) {
      item.hidden = !item.dataset.name.toLowerCase().includes(box.value.trim().toLowerCase());
    }
  });
}
