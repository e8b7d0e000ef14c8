//! The colors and markers of curves. The colors follow the Okabe-Ito palette for color-blind readers, and each curve
//! also has its own marker shape.

use std::f64::consts::TAU;

use plotters::style::RGBColor;

/// The number of styles, which is also the maximum number of curves in one chart.
pub(crate) const STYLE_COUNT: usize = STYLES.len();

/// For each style: the color, the marker's number of corners, and the angle of its first corner as a fraction of a full
/// circle.
const STYLES: [(RGBColor, u32, f64); 8] = [
    (RGBColor(0x00, 0x72, 0xb2), 20, 0.0),
    (RGBColor(0xe6, 0x9f, 0x00), 4, 0.125),
    (RGBColor(0x00, 0x9e, 0x73), 3, 0.75),
    (RGBColor(0xcc, 0x79, 0xa7), 4, 0.0),
    (RGBColor(0xd5, 0x5e, 0x00), 3, 0.25),
    (RGBColor(0x56, 0xb4, 0xe9), 3, 0.0),
    (RGBColor(0x22, 0x22, 0x22), 3, 0.5),
    (RGBColor(0x88, 0x88, 0x88), 5, 0.75),
];

/// The style index of a raw copy curve, which is dashed and has no marker.
pub(super) const RAW_COPY_STYLE: usize = STYLE_COUNT;

pub(super) fn color(style: usize) -> RGBColor {
    if style == RAW_COPY_STYLE { RGBColor(0x55, 0x55, 0x55) } else { STYLES[style % STYLE_COUNT].0 }
}

/// Returns the corners of a marker that has about the same area as a circle of the given radius.
pub(super) fn marker(style: usize, (x, y): (i32, i32), radius: f64) -> Vec<(i32, i32)> {
    let (_, corners, turn) = STYLES[style % STYLE_COUNT];
    let step = TAU / f64::from(corners);
    let radius = radius * (step / step.sin()).sqrt();
    let angles = (0..corners).map(|corner| turn * TAU + f64::from(corner) * step);
    angles.map(|angle| (x + (radius * angle.cos()).round() as i32, y + (radius * angle.sin()).round() as i32)).collect()
}
