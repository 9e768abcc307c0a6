// The console follows the system's light or dark until the user switches, and again once they switch back.

const key = "keel-theme";
const systemDark = matchMedia("(prefers-color-scheme: dark)");

export function applyTheme() {
  document.documentElement.style.colorScheme = localStorage.getItem(key) ?? "";
}

export function switchTheme() {
  const system = systemDark.matches ? "dark" : "light";
  if ((localStorage.getItem(key) ?? system) === system) localStorage.setItem(key, systemDark.matches ? "light" : "dark");
  else localStorage.removeItem(key);
  applyTheme();
}
