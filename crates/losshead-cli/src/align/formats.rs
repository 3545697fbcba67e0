//! Word timings as JSON, subtitles or CTM.

use super::Timed;
use crate::vocabulary::opens;
use serde_json::json;

/// A subtitle ends before a pause of this many seconds, or before it would pass this many seconds or characters.
const PAUSE: f64 = 0.8;
const LONGEST_CUE: f64 = 6.0;
const WIDEST_CUE: usize = 42;
const TITLES: [&str; 6] = ["Mr.", "Mrs.", "Ms.", "Dr.", "Prof.", "St."];

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Json,
    Srt,
    Ctm,
}

impl Format {
    pub(super) fn write(self, words: &[Timed], transcript: &str, recording: &str, device: &str) -> String {
        match self {
            Self::Json => {
                format!("{:#}", json!({ "device": device, "words": words.iter().map(as_json).collect::<Vec<_>>() }))
            }
            Self::Srt => subtitles(words, transcript),
            Self::Ctm => {
                let recording = recording.replace(|letter: char| letter.is_whitespace() || letter == ';', "_");
                words.iter().map(|word| as_ctm(word, &recording)).collect::<Vec<_>>().join("\n")
            }
        }
    }
}

fn as_json(&Timed { word, start, end, confidence }: &Timed) -> serde_json::Value {
    let confidence = (confidence * 1e3).round() / 1e3;
    json!({ "word": word.text, "start": start, "end": end, "confidence": confidence, "wildcard": word.letters.is_none() })
}

fn as_ctm(&Timed { word, start, end, confidence }: &Timed, recording: &str) -> String {
    let mark = if word.letters.is_none() { ";; the next word is a wildcard\n" } else { "" };
    format!("{mark}{recording} 1 {start:.3} {:.3} {} {confidence:.3}", end - start, word.text)
}

fn subtitles(words: &[Timed], transcript: &str) -> String {
    // What is not spoken stays with the word before it, up to the end of its line or an opening mark.
    let offset = |index: usize| match (words[..index].last(), words.get(index)) {
        (None, _) => 0,
        (_, None) => transcript.len(),
        (Some(before), Some(after)) => {
            let gap = before.word.offset + before.word.text.len()..after.word.offset;
            transcript[gap.clone()].find(|it| it == '\n' || opens(it)).map_or(gap.end, |at| gap.start + at)
        }
    };
    let text = |first: usize, end: usize| {
        transcript[offset(first)..offset(end)].split_whitespace().collect::<Vec<_>>().join(" ")
    };
    let (mut cues, mut first) = (Vec::new(), 0);
    for end in 1..=words.len() {
        let (last, so_far) = (&words[end - 1], text(first, end));
        let ends_sentence = !TITLES.contains(&last.word.text.trim_start_matches(|it: char| !it.is_alphanumeric()))
            && so_far
                .trim_end_matches(|it| "\"'”’“‘)]）»«」』 ".contains(it))
                .ends_with(['.', '!', '?', '…', '。', '！', '？']);
        let is_over = words.get(end).is_none_or(|next| {
            next.start - last.end >= PAUSE
                || next.end - words[first].start > LONGEST_CUE
                || text(first, end + 1).chars().count() > WIDEST_CUE
        });
        if ends_sentence || is_over {
            cues.push(format!(
                "{}\n{} --> {}\n{}\n",
                cues.len() + 1,
                clock(words[first].start),
                clock(last.end),
                inert(&so_far)
            ));
            first = end;
        }
    }
    cues.join("\n")
}

fn clock(seconds: f64) -> String {
    let time = (seconds * 1e3).round() as u64;
    format!("{:02}:{:02}:{:02},{:03}", time / 3_600_000, time / 60_000 % 60, time / 1000 % 60, time % 1000)
}

/// SRT has no escapes. An invisible word joiner keeps players from reading tags, entities, overrides or a time's arrow.
fn inert(text: &str) -> String {
    let starts_markup = |rest: &str| {
        let is_entity = || rest[1..].trim_start_matches(|it: char| it.is_alphanumeric() || it == '#').starts_with(';');
        rest.starts_with(['<', '{', '\\']) || rest.starts_with("-->") || (rest.starts_with('&') && is_entity())
    };
    let joined = |(at, letter)| [Some(letter), starts_markup(&text[at..]).then_some('\u{2060}')];
    text.char_indices().flat_map(joined).flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::vocabulary::Vocabulary;

    /// A word takes 0.1 s, and is followed by a pause of a second if it is "wait".
    fn cues(transcript: &str) -> Vec<String> {
        let words = Vocabulary::new(&[("<pad>".into(), 0)].into(), None, None).unwrap().words(transcript);
        let mut start = 0.0;
        let timed = words.iter().map(|word| {
            let timed = Timed { word, start, end: start + 0.1, confidence: 1.0 };
            start += if word.text == "wait" { 1.1 } else { 0.1 };
            timed
        });
        subtitles(&timed.collect::<Vec<_>>(), transcript).lines().skip(2).step_by(4).map(String::from).collect()
    }

    #[test]
    fn a_subtitle_ends_at_a_sentence_a_pause_or_its_width() {
        assert_eq!(
            cues("- Hi, Mr. Li.\n- Bye. « Oui ! » wait so"),
            ["- Hi, Mr. Li.", "- Bye.", "« Oui ! »", "wait", "so"]
        );
        assert_eq!(cues(&"word ".repeat(9)), [["word"; 8].join(" "), "word".into()]);
        assert_eq!(cues("(Dr. No) „Geh.“ so"), ["(Dr. No) „Geh.“", "so"]);
        assert_eq!(cues("AT&T -- &lt;"), ["AT&T -- &\u{2060}lt;"]);
    }
}
