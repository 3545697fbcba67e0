//! From a path to the frames of its tokens and words.

use crate::{Error, Result};
use std::ops::Range;

/// The frames that one label of a target takes.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenSpan {
    /// The label.
    pub label: i64,
    /// Its frames.
    pub frames: Range<usize>,
    /// The mean of their scores.
    pub score: f64,
    /// Their mean probability, if the scores are probabilities or log-probabilities.
    pub confidence: f64,
}

/// The frames from a word's first token to its last.
#[derive(Clone, Debug, PartialEq)]
pub struct WordSpan {
    /// Its frames.
    pub frames: Range<usize>,
    /// The mean confidence over its tokens' frames. Blanks between them do not count.
    pub confidence: f64,
}

/// One span for each run of a label in one sample's path. Scores from 0 to 1, not all 0, are taken for probabilities.
pub fn token_spans<Score: Copy + Into<f64>>(path: &[i64], scores: &[Score], blank: usize) -> Result<Vec<TokenSpan>> {
    if scores.len() != path.len() {
        return Err(Error::invalid(
            "scores",
            scores.len(),
            format_args!("{}, one for each frame of the path", path.len()),
        ));
    }
    let are_probabilities = scores.iter().all(|&score| (0.0..=1.0).contains(&score.into()))
        && scores.iter().any(|&score| score.into() > 0.0);
    let probability = if are_probabilities { std::convert::identity } else { f64::exp };
    let (mut spans, mut start) = (Vec::new(), 0);
    for run in path.chunk_by(i64::eq) {
        let frames = start..start + run.len();
        start = frames.end;
        if run[0] != blank as i64 {
            let mean = |of: fn(f64) -> f64| {
                scores[frames.clone()].iter().map(|&score| of(score.into())).sum::<f64>() / run.len() as f64
            };
            spans.push(TokenSpan { label: run[0], score: mean(|score| score), confidence: mean(probability), frames });
        }
    }
    Ok(spans)
}

/// Groups tokens into words of these lengths, after leaving out the delimiters.
pub fn word_spans(tokens: &[TokenSpan], lengths: &[usize], delimiter: Option<i64>) -> Result<Vec<WordSpan>> {
    let letters: Vec<_> = tokens.iter().filter(|token| Some(token.label) != delimiter).collect();
    let total = lengths.iter().copied().fold(0, usize::saturating_add);
    if total != letters.len() || lengths.contains(&0) {
        let expected = format!("ones above zero that add up to the {} tokens besides delimiters", letters.len());
        return Err(Error::invalid("lengths", format_args!("{} that add up to {total}", lengths.len()), expected));
    }
    let mut rest = &letters[..];
    let word = |&length: &usize| {
        let word = rest.split_off(..length).expect("the lengths add up");
        let over_frames =
            |of: fn(&TokenSpan) -> f64| word.iter().map(|token| of(token) * token.frames.len() as f64).sum::<f64>();
        WordSpan {
            frames: word[0].frames.start..word[length - 1].frames.end,
            confidence: over_frames(|it| it.confidence) / over_frames(|_| 1.0),
        }
    };
    Ok(lengths.iter().map(word).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_become_tokens_and_tokens_words() {
        let tokens =
            token_spans(&[0, 2, 2, 0, 2, 4, 3, 0], &[1.0f64, 0.25, 0.75, 1.0, 0.125, 1.0, 0.5, 1.0].map(f64::ln), 0)
                .unwrap();
        assert_eq!(
            tokens.iter().map(|it| (it.label, it.frames.clone())).collect::<Vec<_>>(),
            [(2, 1..3), (2, 4..5), (4, 5..6), (3, 6..7)]
        );
        assert_eq!(tokens[0].score, (0.25f64.ln() + 0.75f64.ln()) / 2.0);
        assert_eq!(token_spans(&[2, 2], &[0.25f64, 0.75], 0).unwrap()[0].confidence, 0.5);
        let words = word_spans(&tokens, &[2, 1], Some(4)).unwrap();
        assert_eq!((&words[0].frames, &words[1].frames), (&(1..5), &(6..7)));
        assert!((words[0].confidence - 0.375).abs() < 1e-12);
        assert!(word_spans(&tokens, &[2, 1], None).is_err() && word_spans(&tokens, &[4, 0], None).is_err());
    }
}
