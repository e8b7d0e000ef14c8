//! Renders charts as SVG or PNG with plotters. The font is embedded in the program, so no system font is needed.

use std::io::{self, Write};
use std::sync::Once;

use itertools::Itertools;
use plotters::coord::Shift;
use plotters::element::DashedPathElement;
use plotters::prelude::*;
use plotters::style::register_font;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::Picture;
use super::axis::{Axis, place};
use super::chart::{Chart, Curve};
use super::style::{colour, marker};
use crate::text::shorten;

/// The supersampling factor. plotters rounds to whole pixels, so everything is drawn this many times larger.
const FINE: i32 = 4;
const FONT: &str = "sans-serif";
const INK: RGBColor = RGBColor(0x1f, 0x29, 0x33);
const FAINT: RGBColor = RGBColor(0x52, 0x60, 0x6d);
const GRID: RGBColor = RGBColor(0xe4, 0xe7, 0xeb);
/// The width and height in pixels of a chart in the HTML page.
const IN_PAGE: (i32, i32) = (420, 290);
/// The width and height in pixels of the plot area of a standalone chart.
const ALONE: (i32, i32) = (760, 380);
/// The height in pixels of the title and the subtitle of a standalone chart.
const HEAD: i32 = 56;
/// The height in pixels of one line of the legend.
const LINE: i32 = 21;
/// The maximum number of characters in one line of the legend.
const COLUMNS: usize = 100;

/// Corrections for the different ways in which plotters' SVG and bitmap backends size and place text.
#[derive(Clone, Copy)]
struct Setting {
    /// The factor that makes the requested font size equal to the font's em size.
    scale: f64,
    /// The number of supersampled pixels by which text must move down to be vertically centered.
    drop: i32,
}
const SVG_TYPE: Setting = Setting { scale: 1.24, drop: 0 };
const PNG_TYPE: Setting = Setting { scale: 1.1, drop: 2 * FINE };

type Area<Backend> = DrawingArea<Backend, Shift>;
type Drawn<Backend> = Result<(), DrawingAreaErrorKind<<Backend as DrawingBackend>::ErrorType>>;

impl Picture {
    /// Writes the chart as SVG. Its text stays text, which the viewer renders in its own font.
    pub fn write_svg(&self, out: &mut dyn Write) -> io::Result<()> {
        out.write_all(svg(self.size(), |area| self.draw(area, SVG_TYPE))?.as_bytes())
    }

    /// Writes the chart as PNG, at twice the width and height of the SVG.
    pub fn write_png(&self, out: &mut dyn Write) -> io::Result<()> {
        load_font();
        let (width, height) = fine(self.size());
        let mut pixels = vec![0; 3 * (width * height) as usize];
        self.draw(&BitMapBackend::with_buffer(&mut pixels, (width, height)).into_drawing_area(), PNG_TYPE)
            .map_err(io::Error::other)?;
        // Averaging each 2x2 block of pixels halves the image and antialiases the lines.
        let row = 3 * width as usize;
        let squares = pixels.chunks(2 * row).flat_map(|rows| {
            (0..row)
                .filter(|at| at % 6 < 3)
                .map(move |at| [at, at + 3, at + row, at + row + 3].map(|at| u16::from(rows[at])))
        });
        let halved = squares.map(|square| (square.iter().sum::<u16>() / 4) as u8).collect_vec();
        let mut encoder = png::Encoder::new(out, width / 2, height / 2);
        encoder.set_color(png::ColorType::Rgb);
        let mut writer = encoder.write_header()?;
        writer.write_image_data(&halved)?;
        Ok(writer.finish()?)
    }

    fn size(&self) -> (i32, i32) {
        (ALONE.0, HEAD + ALONE.1 + LINE * (self.legend().len() as i32 + 1) + 10)
    }

    /// Returns the lines of the legend. The first line of each entry comes with its curve.
    fn legend(&self) -> Vec<(Option<&Curve>, String)> {
        let entries = self.chart.curves.iter().flat_map(|curve| match format!("{} ({})", curve.label, curve.about) {
            _ if curve.about.is_empty() => vec![(Some(curve), curve.label.clone())],
            whole if whole.chars().count() <= COLUMNS => vec![(Some(curve), whole)],
            _ => vec![(Some(curve), curve.label.clone()), (None, curve.about.clone())],
        });
        entries.collect()
    }

    fn draw<Backend: DrawingBackend>(&self, area: &Area<Backend>, setting: Setting) -> Drawn<Backend> {
        let pen = Pen { area, setting };
        area.fill(&WHITE)?;
        pen.write(&shorten(&self.chart.title, 70), (16 * FINE, 20 * FINE), 17.0, INK, HPos::Left)?;
        pen.write(&shorten(&self.subtitle, 110), (16 * FINE, 42 * FINE), 12.0, FAINT, HPos::Left)?;
        pen.plot(&self.chart, HEAD, ALONE, 11)?;
        let line = |index: usize| (HEAD + ALONE.1 + LINE * index as i32 + LINE / 2) * FINE;
        let legend = self.legend();
        for (index, (curve, text)) in legend.iter().enumerate() {
            curve.iter().try_for_each(|curve| pen.swatch(curve, (30 * FINE, line(index))))?;
            let colour = if curve.is_some() { INK } else { FAINT };
            pen.write(&shorten(text, COLUMNS), (52 * FINE, line(index)), 13.0, colour, HPos::Left)?;
        }
        pen.write(&self.chart.key(), (16 * FINE, line(legend.len())), 11.0, FAINT, HPos::Left)
    }
}

impl Chart {
    /// Renders only the plot area as SVG, because the HTML page supplies the title and the legend.
    pub(super) fn svg(&self) -> io::Result<String> {
        svg(IN_PAGE, |area| Pen { area, setting: SVG_TYPE }.plot(self, 0, IN_PAGE, 6))
    }

    /// Returns the text that explains the bands, rings and crosses in this chart.
    pub(super) fn key(&self) -> String {
        let spots = || self.curves.iter().flat_map(|curve| &curve.points);
        let band = if self.kind.is_some() { "Band: percentiles and repeats." } else { "Band: repeats." };
        let parts = [
            (self.kind.is_none(), "Above 1 is faster."),
            (spots().any(|spot| spot.band[0] < spot.band[1]), band),
            (self.curves.iter().any(|curve| !curve.turns.is_empty()), "Ring: another path takes over."),
            (spots().any(|spot| spot.failed), "Cross: wrong data arrived."),
        ];
        parts.into_iter().filter_map(|(applies, part)| applies.then_some(part)).join(" ")
    }
}

impl Curve {
    /// Renders a sample of the curve's line and marker as SVG, for the legend in the HTML page.
    pub(super) fn swatch(&self) -> io::Result<String> {
        svg((28, 12), |area| Pen { area, setting: SVG_TYPE }.swatch(self, (14 * FINE, 6 * FINE)))
    }
}

struct Pen<'a, Backend: DrawingBackend> {
    area: &'a Area<Backend>,
    setting: Setting,
}

impl<Backend: DrawingBackend> Pen<'_, Backend> {
    fn plot(&self, chart: &Chart, top: i32, (width, height): (i32, i32), ticks: usize) -> Drawn<Backend> {
        let spots = || chart.curves.iter().flat_map(|curve| &curve.points);
        let sizes = Axis::of_sizes(spots().map(|spot| spot.size), ticks);
        let figures = spots().flat_map(|spot| [spot.value, spot.band[0], spot.band[1]]).filter(|&figure| figure > 0.0);
        let area = self.area.clone().shrink((0, top * FINE), (width * FINE, height * FINE));
        let mut builder = ChartBuilder::on(&area);
        builder
            .margin_top(10 * FINE)
            .margin_bottom(6 * FINE)
            .margin_right(20 * FINE)
            .x_label_area_size(38 * FINE)
            .y_label_area_size(70 * FINE);
        let mut plot = builder.build_cartesian_2d(sizes, Axis::of_figures(chart.kind, figures))?;
        let mut mesh = plot.configure_mesh();
        mesh.bold_line_style(GRID.stroke_width(FINE as u32))
            .axis_style(GRID.stroke_width(FINE as u32))
            .set_all_tick_mark_size(3 * FINE);
        mesh.label_style(self.font(12.5, FAINT)).y_label_offset(self.setting.drop).x_desc("message size").draw()?;

        let at = |size, value| plot.backend_coord(&(place(size), value));
        if chart.kind.is_none() {
            let ends = [plot.x_range().start, plot.x_range().end].map(|end| plot.backend_coord(&(end, 1.0)));
            self.area.draw(&PathElement::new(ends, FAINT.stroke_width(FINE as u32)))?;
        }
        // A logarithmic axis cannot show a value of 0.
        let sound =
            |curve: &Curve| curve.points.iter().copied().filter(|spot| spot.value > 0.0 && !spot.failed).collect_vec();
        for curve in chart.curves.iter().filter(|curve| !curve.is_dashed) {
            let edge = |side: usize| {
                sound(curve).into_iter().map(move |spot| (spot.size, spot.band[side].max(f64::MIN_POSITIVE)))
            };
            let outline = edge(0).chain(edge(1).rev()).map(|(size, value)| at(size, value)).collect_vec();
            self.area.draw(&Polygon::new(outline, colour(curve.style).mix(0.16)))?;
        }
        // The first curve is drawn last and with smaller markers, so that a curve underneath it stays visible.
        for (index, curve) in chart.curves.iter().enumerate().rev() {
            let points = sound(curve).iter().map(|spot| at(spot.size, spot.value)).collect_vec();
            self.line(curve, &points, &points, if index == 0 && chart.curves.len() > 1 { 2.0 } else { 2.7 })?;
        }
        for curve in &chart.curves {
            for spot in curve.points.iter().filter(|spot| spot.value > 0.0) {
                let (x, y) = at(spot.size, spot.value);
                if spot.failed {
                    self.area.draw(&Cross::new((x, y), 6 * FINE, BLACK.stroke_width(2 * FINE as u32)))?;
                }
                if let Some((_, path)) =
                    curve.turns.iter().take(4).find(|(size, _)| *size == spot.size && !curve.is_dashed)
                {
                    let ring = marker(0, (x, y), 7.0 * f64::from(FINE));
                    self.stroke(&[&ring[..], &ring[..1]].concat(), INK.stroke_width(FINE as u32))?;
                    // Curves rise, so the label goes below and to the right. Near the right edge it goes above and to
                    // the left.
                    let fits = x < (width - 7 * path.len().min(16) as i32) * FINE;
                    let (side, anchor) = if fits { (1, HPos::Left) } else { (-1, HPos::Right) };
                    self.write(&shorten(path, 16), (x + side * 2 * FINE, y + side * 14 * FINE), 11.0, INK, anchor)?;
                }
            }
        }
        Ok(())
    }

    fn swatch(&self, curve: &Curve, (x, y): (i32, i32)) -> Drawn<Backend> {
        self.line(curve, &[(x - 13 * FINE, y), (x + 13 * FINE, y)], &[(x, y)], 3.5)
    }

    fn line(&self, curve: &Curve, points: &[(i32, i32)], marked: &[(i32, i32)], radius: f64) -> Drawn<Backend> {
        let colour = colour(curve.style);
        if curve.is_dashed && points.len() > 1 {
            return self.area.draw(&DashedPathElement::new(
                points.to_vec(),
                5 * FINE,
                3 * FINE,
                colour.stroke_width(5),
            ));
        }
        self.stroke(points, colour.stroke_width(6))?;
        marked.iter().try_for_each(|&point| {
            self.area.draw(&Polygon::new(marker(curve.style, point, radius * f64::from(FINE)), colour))
        })
    }

    fn stroke(&self, points: &[(i32, i32)], style: ShapeStyle) -> Drawn<Backend> {
        self.area.draw(&PathElement::new(points, style))
    }

    fn write(&self, text: &str, (x, y): (i32, i32), size: f64, colour: RGBColor, anchor: HPos) -> Drawn<Backend> {
        self.area.draw_text(
            text,
            &self.font(size, colour).pos(Pos::new(anchor, VPos::Center)),
            (x, y + self.setting.drop),
        )
    }

    fn font(&self, size: f64, colour: RGBColor) -> TextStyle<'static> {
        (FONT, size * self.setting.scale * f64::from(FINE)).into_font().color(&colour)
    }
}

fn svg(size: (i32, i32), draw: impl FnOnce(&Area<SVGBackend>) -> Drawn<SVGBackend<'static>>) -> io::Result<String> {
    load_font();
    let (mut text, (width, height)) = (String::new(), fine(size));
    draw(&SVGBackend::with_string(&mut text, (width, height)).into_drawing_area()).map_err(io::Error::other)?;
    let dimensions = |width, height| format!("width=\"{width}\" height=\"{height}\"");
    Ok(text.replacen(&dimensions(width as i32, height as i32), &dimensions(size.0, size.1), 1))
}

fn fine((width, height): (i32, i32)) -> (u32, u32) {
    ((width * FINE) as u32, (height * FINE) as u32)
}

fn load_font() {
    static LOADED: Once = Once::new();
    LOADED
        .call_once(|| assert!(register_font(FONT, FontStyle::Normal, dejavu::sans::regular()).is_ok(), "a valid font"));
}
