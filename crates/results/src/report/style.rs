//! How curves are told apart: by Okabe and Ito's colours for colour-blind readers, and also by shape.

use std::f64::consts::TAU;

use plotters::style::RGBColor;

/// The most curves in one chart.
pub(super) const COUNT: usize = STYLES.len();

/// A colour, and the corners of a marker with the turn of its first.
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

/// That of a floor, which is dashed and has no marker.
pub(super) const FLOOR: usize = COUNT;

pub(super) fn colour(style: usize) -> RGBColor {
    if style == FLOOR { RGBColor(0x55, 0x55, 0x55) } else { STYLES[style % COUNT].0 }
}

/// The corners of a marker with about the area of a circle of this radius.
pub(super) fn marker(style: usize, (x, y): (i32, i32), radius: f64) -> Vec<(i32, i32)> {
    let (_, corners, turn) = STYLES[style % COUNT];
    let step = TAU / f64::from(corners);
    let radius = radius * (step / step.sin()).sqrt();
    let angles = (0..corners).map(|corner| turn * TAU + f64::from(corner) * step);
    angles.map(|angle| (x + (radius * angle.cos()).round() as i32, y + (radius * angle.sin()).round() as i32)).collect()
}
