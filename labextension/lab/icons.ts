import { LabIcon } from "@jupyterlab/ui-components";

const svg = (shapes: string) => `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">${shapes}</svg>`;

const SLIDERS =
  "M3 5h9v2H3zM18 5h3v2h-3zM14 3h2.5v6H14zM3 11h3v2H3zM12 11h9v2h-9zM7.5 9H10v6H7.5zM3 17h7v2H3zM16 17h5v2h-5zM12 15h2.5v6H12z";
const LAYERS = "M12 2 2 7.5 12 13l10-5.5zM4.2 10.8 2 12l10 5.5L22 12l-2.2-1.2-7.8 4.3zM4.2 15.3 2 16.5 12 22l10-5.5-2.2-1.2-7.8 4.3z";

// The jp-icon classes take their colour from the theme.
export const tuneIcon = new LabIcon({
  name: "tune-magics:tune",
  svgstr: svg(`<path class="jp-icon3 jp-icon-selectable" fill="#616161" d="${SLIDERS}"/>`),
});
export const templateIcon = new LabIcon({
  name: "tune-magics:template",
  svgstr: svg(`<path fill="#4f7df3" d="${SLIDERS}"/>`),
});
export const ggufIcon = new LabIcon({
  name: "tune-magics:gguf",
  svgstr: svg(`<path class="jp-icon-selectable" fill="#4f7df3" d="${LAYERS}"/>`),
});
