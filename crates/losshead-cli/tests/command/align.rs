//! `losshead align` on the example recording.

use super::{assert_fails, losshead};
use serde_json::Value;
use std::fs;
use tempfile::TempDir;

const EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/speech");

struct Folder(TempDir);

impl Folder {
    fn with(transcript: &str) -> Self {
        let folder = Self(TempDir::new().unwrap());
        fs::write(folder.path("said.txt"), transcript).unwrap();
        folder
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().into()
    }

    fn arguments<T>(&self, options: &[&str], run: impl Fn(&[&str]) -> T) -> T {
        let files = [format!("{EXAMPLE}/emissions.npy"), format!("{EXAMPLE}/vocab.json"), self.path("said.txt")];
        run(&[&["align", &files[0], &files[1], &files[2]], options].concat())
    }

    fn words(&self) -> Vec<Value> {
        let report: Value = serde_json::from_str(&self.arguments(&[], losshead).unwrap()).unwrap();
        report["words"].as_array().unwrap().clone()
    }
}

fn transcript() -> String {
    fs::read_to_string(format!("{EXAMPLE}/transcript.txt")).unwrap()
}

fn times(words: &[Value]) -> Vec<[f64; 2]> {
    words.iter().map(|word| ["start", "end"].map(|key| word[key].as_f64().unwrap())).collect()
}

#[test]
fn a_transcript_as_typed_gives_the_same_timings_and_keeps_its_spelling() {
    let clean = Folder::with(&transcript().to_uppercase().replace([',', '.'], "")).words();
    assert!(times(&clean).concat().is_sorted() && clean.len() == transcript().split_whitespace().count());
    let typed = format!(
        "\u{feff}“{}” —\r\n\r\n",
        transcript().trim().replace('\n', "\r\n\r\n").replacen('e', "e\u{301}", 2).replacen('a', "à", 1)
    );
    let found = Folder::with(&typed).words();
    assert_eq!(times(&found), times(&clean));
    assert!(found.iter().map(|it| it["word"].as_str().unwrap()).eq(typed[3..].split_whitespace().take(clean.len())));
}

#[test]
fn a_word_that_cannot_be_spelled_takes_the_place_of_what_was_said() {
    let (clean, mut words) =
        (Folder::with(&transcript()).words(), transcript().split_whitespace().map(String::from).collect::<Vec<_>>());
    words.splice(3..6, ["1999".into()]);
    let folder = Folder::with(&words.join(" "));
    let (found, [said, wild]) = (folder.words(), [times(&clean), times(&folder.words())]);
    assert!(found.iter().enumerate().all(|(at, word)| word["wildcard"] == (at == 3)));
    assert_eq!((&wild[..3], &wild[4..]), (&said[..3], &said[6..]));
    assert!((wild[3][0] - said[3][0]).abs() < 0.1 && (wild[3][1] - said[5][1]).abs() < 0.1, "{wild:?}, {said:?}");
    let ctm = folder.arguments(&["--format", "ctm"], losshead).unwrap();
    assert!(
        ctm.contains(&format!("wildcard\nemissions 1 {:.3} {:.3} 1999 ", wild[3][0], wild[3][1] - wild[3][0])),
        "{ctm}"
    );
}

#[test]
fn subtitles_and_the_plot_keep_markup_as_text() {
    let said = transcript().replacen(' ', " <b>R&D{\\an8} --> ", 1);
    let folder = Folder::with(&said);
    let (srt, svg) = (folder.path("out.SRT"), folder.path("out.svg"));
    folder.arguments(&["--output", &srt, "--plot", &svg, "--frame-duration", "10"], losshead).unwrap();
    let (srt, svg) = (fs::read_to_string(srt).unwrap(), fs::read_to_string(svg).unwrap());
    let cues: Vec<Vec<_>> = srt.trim_end().split("\n\n").map(|cue| cue.lines().collect()).collect();
    assert!(
        cues.iter().zip(1..).all(|(cue, number)| cue.len() == 3 && cue[0] == number.to_string() && cue[1].len() == 29)
    );
    assert!(cues.last().unwrap()[1].starts_with("01:"), "{srt}");
    let text = cues.iter().map(|cue| cue[2]).collect::<Vec<_>>().join(" ");
    assert!(!["<b", "{\\", "-->"].iter().any(|markup| text.contains(markup)));
    assert!(text.replace(['\u{2060}', ' '], "") == said.replace(char::is_whitespace, ""), "{text}");
    assert!(svg.ends_with("</svg>\n") && svg.contains("&lt;b&gt;R&amp;D") && !svg.contains("<b>"));
}

#[test]
fn bad_requests_are_named_and_write_nothing() {
    let folder = Folder::with(&transcript());
    let fails = |options: &[&str], cause| folder.arguments(options, |arguments| assert_fails(arguments, cause));
    fails(&["--output", &folder.path("said.txt"), "--format", "srt"], "would overwrite the transcript");
    fails(&["--output", &folder.path("out.txt")], "choose with --format");
    fails(&["--plot", &folder.path("out.png")], "name a .svg file");
    fails(&["--frame-duration", "0"], "--frame-duration is 0");
    fs::write(folder.path("said.txt"), transcript().repeat(4)).unwrap();
    fails(&["--output", &folder.path("out.srt")], "but the emissions have 531");
    fs::write(folder.path("said.txt"), " …\n").unwrap();
    fails(&[], "has no words");
    assert_eq!(fs::read_dir(folder.0.path()).unwrap().count(), 1);
}
