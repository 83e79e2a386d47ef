// Write figures as common/units.py does. Times are microseconds.
const whole = (value) => Math.round(value).toLocaleString("en-US");
const number = (value) => (value >= 9.95 ? whole(value) : String(Number(value.toPrecision(2))));
const percent = (part) => (part > 0 && part < 0.005 ? "<1%" : `${Math.round(100 * part)}%`);

function duration(time) {
  if (time < 999.5) return `${Math.round(time)} µs`;
  if (time < 999.5e3) return `${number(time / 1e3)} ms`;
  if (time < 99.95e6) return `${(time / 1e6).toFixed(1)} s`;
  const seconds = Math.round(time / 1e6);
  const minutes = Math.floor(seconds / 60);
  return minutes < 60 ? `${minutes} min ${seconds % 60} s` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

function quantity(value, unit) {
  if (unit === "s") return duration(value * 1e6);
  if (unit !== "bytes") return number(value) + unit;
  const power = Math.min(Math.floor(Math.log10(Math.max(value, 1) / 0.9995) / 3), 4);
  return `${number(value / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

// Write a point in time, with the digits that tell it from one that is `step` later.
function formatTime(time, step) {
  const digits = clamp(Math.ceil(6 - Math.log10(step) - 1e-9), 0, 6);
  return `${(time / 1e6).toLocaleString("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits })} s`;
}

const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

// Return the index of the last of the sorted values that is not above `value`, or -1.
function lastUpTo(sorted, value) {
  let [low, high] = [0, sorted.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle] <= value) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}
