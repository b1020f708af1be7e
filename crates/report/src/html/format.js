// Formats numbers as stridescope_profile::units does, from its table of units. A test compares the two.

/** Rust rounds a tie to the even digit, and toFixed rounds it up. @type {(value: number, decimals: number) => string} */
function formatDecimal(value, decimals) {
  const isTie = (value * 2 ** (decimals + 1)) % 2 === 1;
  const truncated = value.toFixed(decimals + 1).replace(/\.?5$/, "");
  return isTie && /[02468]$/.test(truncated) ? truncated : value.toFixed(decimals);
}

/** @type {(amount: number, scale: {base: number, suffixes: string[], max_with_decimal: number}) => string} */
function formatScaled(amount, scale) {
  // Strides can be negative.
  if (amount < 0) return `-${formatScaled(-amount, scale)}`;
  let value = Math.trunc(amount);
  let power = 0;
  for (; value >= scale.base && power + 1 < scale.suffixes.length; power++) value /= scale.base;
  return formatDecimal(value, power > 0 && value < scale.max_with_decimal ? 1 : 0) + scale.suffixes[power];
}

/** @type {(units: any) => Record<"seconds" | "bytes" | "count" | "digits" | "percent", (amount: number) => string>} */
const createFormatters = (units) => ({
  seconds(amount) {
    const unit =
      units.time.find(({ min, max }) => amount >= (min ?? -Infinity) && amount < (max ?? Infinity)) ??
      units.time.at(-1);
    const value = amount * unit.per_second;
    return formatDecimal(unit.rounds_up ? Math.ceil(value) : value, unit.decimals) + unit.suffix;
  },
  bytes: (amount) => formatScaled(amount, units.bytes),
  count: (amount) => formatScaled(amount, units.count),
  digits: (amount) => amount.toLocaleString("en", { maximumFractionDigits: 0 }),
  percent: (fraction) =>
    fraction > 0 && fraction < units.min_rounded_fraction ? "<1%" : `${formatDecimal(100 * fraction, 0)}%`,
});
