//! What was left out of a file, in room that does not grow with the file.

const SHOWN: usize = 20;

#[derive(Default)]
pub(super) struct Notes {
    /// Each with how often it was given.
    kept: Vec<(String, usize)>,
    others: usize,
}

impl Notes {
    pub(super) fn add(&mut self, note: String) {
        match self.kept.iter().position(|(kept, _)| *kept == note) {
            Some(index) => self.kept[index].1 += 1,
            None if self.kept.len() < SHOWN => self.kept.push((note, 1)),
            None => self.others += 1,
        }
    }

    pub(super) fn finish(self) -> Vec<String> {
        let kept = self.kept.into_iter();
        let kept = kept.map(|(note, times)| if times == 1 { note } else { format!("{note} ({times} times)") });
        kept.chain((self.others > 0).then(|| format!("and {} more such notes", self.others))).collect()
    }
}
