//! Spells a transcript in a model's characters.

use crate::files;
use anyhow::{Context, Result, bail, ensure};
use std::collections::HashMap;
use std::path::Path;
use unicode_normalization::{UnicodeNormalization, char::is_combining_mark};
use unicode_properties::{GeneralCategory, GeneralCategoryGroup, UnicodeGeneralCategory};

/// Punctuation that is read aloud, and so cannot be left out.
const SPOKEN: &str = "%&@#§‰";
const PAUSES: [&str; 7] = ["..", ",", ";", ":", "!", "?", ")"];
const APOSTROPHES: [char; 6] = ['\'', '’', '‘', 'ʼ', '`', '´'];

pub struct Vocabulary {
    /// Without the blank and the delimiter.
    letters: HashMap<char, u32>,
    /// Letters that Unicode's composed form takes apart, as it does those with a nukta, and their parts.
    uncomposed: Vec<(char, String)>,
    pub blank: u32,
    pub delimiter: Option<u32>,
    pub classes: usize,
}

/// The label of a word that cannot be spelled.
pub const WILDCARD: i32 = -1;

/// What is spoken between two spaces or dashes, or one character of a script without spaces.
pub struct Word<'a> {
    /// As it was typed, with its punctuation.
    pub text: &'a str,
    /// Where it starts in the transcript.
    pub offset: usize,
    /// Whether the delimiter comes after it.
    is_delimited: bool,
    /// `None` if the vocabulary cannot spell it.
    pub letters: Option<Vec<u32>>,
}

impl Vocabulary {
    /// Reads a `vocab.json`. A token that is not named is looked for under its usual names.
    pub fn read(path: &Path, blank: Option<&str>, delimiter: Option<&str>) -> Result<Self> {
        let tokens: HashMap<String, u32> = serde_json::from_str(&files::read_text(path)?)
            .with_context(|| format!("{} is not a JSON object from tokens to class numbers", path.display()))?;
        Self::new(&tokens, blank, delimiter).with_context(|| format!("cannot use {}", path.display()))
    }

    pub fn new(tokens: &HashMap<String, u32>, blank: Option<&str>, delimiter: Option<&str>) -> Result<Self> {
        let find = |named: Option<&str>, usual: &[&str]| match named {
            Some(token) => tokens.get(token).copied().map(Some).with_context(|| format!("it has no token {token:?}")),
            None => Ok(usual.iter().find_map(|&token| tokens.get(token).copied())),
        };
        let blank = find(blank, &["<blank>", "<blk>", "<pad>", "[PAD]"])?
            .context("it has no <pad>: name the blank with --blank")?;
        let delimiter = find(delimiter, &["|", " "])?;
        ensure!(delimiter != Some(blank), "the blank and the word delimiter are the same token");
        let letters = tokens.iter().filter(|&(_, &class)| class != blank && Some(class) != delimiter);
        let is_special = |token: &str| token.chars().count() > 2 && (token.starts_with('<') || token.starts_with('['));
        let spelling = letters.filter(|(token, _)| !is_special(token)).map(|(token, &class)| {
            let letter = token.nfc().collect::<String>().parse::<char>().or_else(|_| token.parse());
            letter.map(|letter| (letter, class)).map_err(|_| token)
        });
        if let Some(token) = spelling.clone().filter_map(Result::err).min() {
            bail!("its token {token:?} is not one character: transcripts can be spelled only in characters");
        }
        let letters: HashMap<_, _> = spelling.flatten().collect();
        let composed = letters.keys().map(|&letter| (letter, std::iter::once(letter).nfc().collect::<String>()));
        let uncomposed = composed.filter(|(_, parts)| parts.chars().count() > 1).collect();
        Ok(Self {
            letters,
            uncomposed,
            blank,
            delimiter,
            classes: tokens.values().max().map_or(0, |&last| last as usize + 1),
        })
    }

    /// Case, accents and punctuation are spelled where the vocabulary has them.
    pub fn words<'a>(&self, transcript: &'a str) -> Vec<Word<'a>> {
        let mut words = Vec::<Word>::new();
        let mut offset = 0;
        while offset < transcript.len() {
            let piece = self.first_piece(&transcript[offset..]);
            let spoken = piece.trim_end_matches(|letter| self.separates(letter));
            let is_delimited = spoken != piece
                || !spoken
                    .chars()
                    .chain(transcript[offset + piece.len()..].chars().find(|it| it.is_alphanumeric()))
                    .any(stands_alone);
            match (self.spell_word(spoken), words.last_mut()) {
                (Some(letters), Some(last)) if letters.is_empty() => last.is_delimited |= is_delimited,
                (Some(letters), None) if letters.is_empty() => {}
                (letters, _) => words.push(Word { text: piece.trim_end(), offset, is_delimited, letters }),
            }
            offset += piece.len();
        }
        words
    }

    /// Up to and with a separator; or up to a letter after a pause that has no space, or beside one that stands alone.
    fn first_piece<'a>(&self, text: &'a str) -> &'a str {
        let mut last_sounded = None;
        for (at, letter) in text.char_indices() {
            if self.separates(letter) {
                return &text[..at + letter.len_utf8()];
            }
            let is_sounded = letter.is_alphanumeric() && !is_combining_mark(letter);
            if let Some(last) = last_sounded.filter(|_| is_sounded || opens(letter)) {
                let before = text[..at].trim_end_matches(['"', '”']);
                let follows_pause = letter.is_alphabetic() && PAUSES.iter().any(|pause| before.ends_with(pause));
                let starts_sentence = before.ends_with('.') && char::is_lowercase(last) && letter.is_uppercase();
                if follows_pause || starts_sentence || letter == '(' || stands_alone(last) || stands_alone(letter) {
                    return &text[..at];
                }
            }
            last_sounded = is_sounded.then_some(letter).or(last_sounded);
        }
        text
    }

    /// The words' labels, with the delimiter between them.
    pub fn labels(&self, words: &[Word]) -> Vec<i64> {
        let mut labels = Vec::new();
        for (word, count) in words.iter().zip(1..) {
            match &word.letters {
                Some(letters) => labels.extend(letters.iter().copied().map(i64::from)),
                None => labels.push(WILDCARD.into()),
            }
            labels.extend(self.delimiter.filter(|_| word.is_delimited && count < words.len()).map(i64::from));
        }
        labels
    }

    /// The labels of a transcript that needs no wildcard.
    pub fn spell(&self, transcript: &str) -> Result<Vec<i64>> {
        let words = self.words(transcript);
        if let Some(Word { text, offset, .. }) = words.iter().find(|word| word.letters.is_none()) {
            let line = 1 + transcript[..*offset].matches('\n').count();
            bail!("the vocabulary cannot spell {text:?}, on line {line}: write it as it is spoken");
        }
        Ok(self.labels(&words))
    }

    /// What a plot calls a label.
    pub fn name(&self, label: i64) -> String {
        match u32::try_from(label) {
            Err(_) => "wildcard".into(),
            Ok(class) if class == self.blank => "blank".into(),
            Ok(class) => self
                .letters
                .iter()
                .find(|(_, it)| **it == class)
                .map_or("space".into(), |(letter, _)| letter.to_string()),
        }
    }

    fn separates(&self, letter: char) -> bool {
        let joins_words = letter.general_category() == GeneralCategory::DashPunctuation || "/…|".contains(letter);
        letter.is_whitespace() || (joins_words && !self.letters.contains_key(&letter))
    }

    fn spell_word(&self, word: &str) -> Option<Vec<u32>> {
        let apostrophe = APOSTROPHES.into_iter().find(|it| self.letters.contains_key(it)).unwrap_or('\'');
        let unified = |letter| {
            if APOSTROPHES.contains(&letter) && !self.letters.contains_key(&letter) { apostrophe } else { letter }
        };
        let word: String = word.chars().map(unified).nfc().collect();
        let word = self.uncomposed.iter().fold(word, |word, (letter, parts)| word.replace(parts, &letter.to_string()));
        let word: Vec<_> = word.chars().collect();
        let is_sounded = |letter: &char| letter.is_alphanumeric();
        let inside = word.iter().position(is_sounded).unwrap_or(0)..word.iter().rposition(is_sounded).unwrap_or(0);
        let mut labels = Vec::new();
        // An apostrophe outside a word is a quotation mark.
        for (_, &letter) in
            word.iter().enumerate().filter(|&(at, &letter)| !"'’‘".contains(letter) || inside.contains(&at))
        {
            // The letter itself, or else its parts: a base with accents, or those of a ligature.
            if !self.push(letter, &mut labels)
                && !std::iter::once(letter).nfkd().all(|part| self.push(part, &mut labels) || is_silent(part))
            {
                return None;
            }
        }
        Some(labels)
    }

    /// Adds a letter in whichever case the vocabulary has, if it has any.
    fn push(&self, letter: char, labels: &mut Vec<u32>) -> bool {
        let forms = [letter.to_string(), letter.to_uppercase().collect(), letter.to_lowercase().collect()];
        let spelled =
            forms.iter().find_map(|form| form.chars().map(|part| self.letters.get(&part)).collect::<Option<Vec<_>>>());
        spelled.map(|classes| labels.extend(classes)).is_some()
    }
}

/// An opening bracket or quotation mark.
pub fn opens(letter: char) -> bool {
    matches!(letter.general_category(), GeneralCategory::OpenPunctuation | GeneralCategory::InitialPunctuation)
}

/// Kana and ideographs.
fn stands_alone(letter: char) -> bool {
    matches!(letter, '\u{3040}'..='\u{30ff}' | '\u{3400}'..='\u{9fff}' | '\u{f900}'..='\u{faff}' | '\u{20000}'..='\u{3ffff}')
}

fn is_silent(letter: char) -> bool {
    let is_punctuation =
        letter.general_category_group() == GeneralCategoryGroup::Punctuation && !SPOKEN.contains(letter);
    is_punctuation || is_combining_mark(letter) || letter.general_category() == GeneralCategory::Format
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_ideograph_is_a_word_with_no_delimiter_of_its_own() {
        let tokens = ["<pad>", "|", "你", "好"].map(String::from).into_iter().zip(0..).collect();
        let vocabulary = Vocabulary::new(&tokens, None, None).unwrap();
        let words = vocabulary.words("你好。「你」12好 你");
        assert_eq!(words.iter().map(|word| word.text).collect::<Vec<_>>(), ["你", "好。", "「你」", "12", "好", "你"]);
        assert_eq!(vocabulary.labels(&words), [2, 3, 2, -1, 3, 1, 2]);
    }

    fn respelled(alphabet: &str, transcript: &str) -> Result<String> {
        let tokens: Vec<_> = ["<pad>".into()].into_iter().chain(alphabet.chars().map(String::from)).collect();
        let vocabulary = Vocabulary::new(&tokens.iter().cloned().zip(0..).collect(), None, None)?;
        Ok(vocabulary.spell(transcript)?.into_iter().map(|label| &*tokens[label as usize]).collect())
    }

    const ENGLISH: &str = "|ABCDEFGHIJKLMNOPQRSTUVWXYZ'";

    #[test]
    fn a_transcript_as_typed_gives_the_clean_labels() {
        let typed = "\r\n  “It’s a ‘ﬁne’ caf\u{e9},”\r\n\r\n she\u{a0}said — well-known… (cafe\u{301}!)\u{200b}\n";
        assert_eq!(respelled(ENGLISH, typed).unwrap(), "IT'S|A|FINE|CAFE|SHE|SAID|WELL|KNOWN|CAFE");
        assert_eq!(respelled(ENGLISH, "so...then,it‘s U.S.").unwrap(), "SO|THEN|IT'S|US");
        assert_eq!(respelled(ENGLISH, "“Go,”he said(low)then left.So:no").unwrap(), "GO|HE|SAID|LOW|THEN|LEFT|SO|NO");
        assert_eq!(respelled("|its’", "‘it's it’s’").unwrap(), "it’s|it’s");
    }

    #[test]
    fn what_the_vocabulary_has_is_kept() {
        assert_eq!(respelled("|aAcefé-,", "A-cafe\u{301}, CAFÉ").unwrap(), "A-café,|cAfé");
        assert_eq!(respelled("\u{95b}", "\u{95b}\u{91c}\u{93c}").unwrap(), "\u{95b}\u{95b}");
        assert_eq!(respelled("你好", "你 好。").unwrap(), "你好");
    }

    #[test]
    fn word_pieces_are_refused() {
        let tokens = ["<pad>", "<unk>", "T", "▁THE"].map(String::from).into_iter().zip(0..).collect();
        assert!(
            Vocabulary::new(&tokens, None, None).err().unwrap().to_string().contains("\"▁THE\" is not one character")
        );
    }

    #[test]
    fn a_word_that_cannot_be_spelled_is_named() {
        for word in ["1999", "R&D", "5%", "$", "привет"] {
            let message = respelled(ENGLISH, &format!("in\nthe {word} now")).unwrap_err().to_string();
            assert!(message.contains(&format!("{word:?}, on line 2")), "{message}");
        }
    }
}
