//! The path over the emissions, as SVG. A row is a class, and darker cells are likelier.

use super::Timed;
use crate::recording::Recording;
use crate::vocabulary::Vocabulary;
use std::collections::BTreeMap;
use std::fmt::Write;

/// Longer recordings put several frames in a column.
const MOST_COLUMNS: usize = 1500;
/// The classes that the path uses most get a row.
const MOST_ROWS: usize = 64;
/// In pixels.
const COLUMN: usize = 4;
const ROW: usize = 12;
const MARGIN: usize = 60;

fn escaped(text: &str) -> String {
    let printable: String =
        text.chars().filter(|&letter| !letter.is_control() && !('\u{fffe}'..='\u{ffff}').contains(&letter)).collect();
    printable.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

/// Each of the given classes' greatest probability in some frames.
fn likeliest(recording: &Recording, frames: std::ops::Range<usize>, classes: &[i64]) -> Vec<f64> {
    let mut greatest = vec![0.0f64; classes.len()];
    for frame in frames {
        let value = |class: usize| recording.emissions.elements.get(frame * recording.classes + class);
        let top = (0..recording.classes).map(value).fold(f64::MIN, f64::max);
        let sum: f64 = (0..recording.classes).map(|class| (value(class) - top).exp()).sum();
        for (greatest, &class) in greatest.iter_mut().zip(classes).filter(|(_, class)| **class >= 0) {
            *greatest = greatest.max((value(class as usize) - top).exp() / sum);
        }
    }
    greatest
}

pub(super) fn draw(
    recording: &Recording,
    vocabulary: &Vocabulary,
    path: &[i64],
    words: &[Timed],
    seconds: f64,
) -> String {
    let mut uses = BTreeMap::<i64, usize>::new();
    path.iter().for_each(|&label| *uses.entry(label).or_default() += 1);
    let mut classes: Vec<_> = uses.keys().copied().collect();
    classes.sort_by_key(|class| std::cmp::Reverse(uses[class]));
    classes.truncate(MOST_ROWS);
    let step = path.len().div_ceil(MOST_COLUMNS);
    let (width, height) = (path.len().div_ceil(step) * COLUMN, classes.len() * ROW);

    let (whole_width, whole_height) = (width + 2 * MARGIN, height + 2 * MARGIN);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{whole_width}' height='{whole_height}' font-family='sans-serif' font-size='10'>\n\
         <rect width='100%' height='100%' fill='white'/>\n<g transform='translate({MARGIN} {MARGIN})'>\n"
    );
    let mut add = |element: std::fmt::Arguments| writeln!(svg, "{element}").expect("a string takes any text");
    for (row, &class) in classes.iter().enumerate() {
        add(format_args!(
            "<text x='-4' y='{}' text-anchor='end'>{}</text>",
            row * ROW + 9,
            escaped(&vocabulary.name(class))
        ));
    }
    for (column, labels) in path.chunks(step).enumerate() {
        let probabilities = likeliest(recording, column * step..column * step + labels.len(), &classes);
        for (row, (class, probability)) in classes.iter().zip(probabilities).enumerate() {
            let (x, y) = (column * COLUMN, row * ROW);
            if probability >= 0.02 {
                add(format_args!(
                    "<rect x='{x}' y='{y}' width='{COLUMN}' height='{ROW}' fill='#247' opacity='{probability:.2}'/>"
                ));
            }
            if labels.contains(class) {
                add(format_args!("<rect x='{x}' y='{}' width='{COLUMN}' height='3' fill='#f80'/>", y + ROW / 2 - 1));
            }
        }
    }
    let (x_of, mut free_from) = (|time: f64| time / seconds * (path.len() * COLUMN) as f64 / step as f64, 0.0);
    for word in words {
        let x = x_of(word.start);
        if x >= free_from {
            add(format_args!("<text transform='translate({x:.1} -6) rotate(-40)'>{}</text>", escaped(word.word.text)));
            free_from = x + 12.0;
        }
    }
    for time in (0..=4).map(|quarter| seconds * f64::from(quarter) / 4.0) {
        add(format_args!("<text x='{:.1}' y='{}' text-anchor='middle'>{time:.1} s</text>", x_of(time), height + 16));
    }
    add(format_args!(
        "<text y='{}'>Blue: the model's probability. Orange: the path.</text>\n</g>\n</svg>",
        height + 36
    ));
    svg
}
