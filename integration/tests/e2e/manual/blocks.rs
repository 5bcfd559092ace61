//! Finding the blocks of commands in a page.

/// The first words by which an indented block is known to hold commands.
const COMMANDS: &str = "$ #!/bin/bash apt cargo cc cd export gcc git ln make mkdir module mpicc \
    prun prun-perftest prunctl python3 salloc sbatch srun sudo";

#[derive(Debug, Default, PartialEq)]
pub(super) struct Block {
    /// The number of its first line.
    pub(super) line: usize,
    pub(super) lines: Vec<String>,
    pub(super) not_run: bool,
    pub(super) status: Option<i32>,
    pub(super) meanwhile: Option<String>,
    /// The block is no list of commands, but the contents of a file with this name.
    pub(super) file: Option<String>,
    /// The block runs only in the test that provides this program.
    pub(super) needs: Option<String>,
}

impl Block {
    /// Takes the text of an HTML comment, which need not be meant for us.
    fn obey(&mut self, comment: &str) {
        if comment.starts_with("not run: ") {
            self.not_run = true;
        } else if let Some(status) = comment.strip_prefix("status ") {
            self.status = Some(status.parse().expect(comment));
        } else if let Some(command) = comment.strip_prefix("while: ") {
            self.meanwhile = Some(command.to_owned());
        } else if let Some(name) = comment.strip_prefix("file: ") {
            self.file = Some(name.to_owned());
        } else if let Some(program) = comment.strip_prefix("needs: ") {
            self.needs = Some(program.to_owned());
        }
    }

    /// Whether it shows `$ COMMAND` lines with their output.
    pub(super) fn is_transcript(&self) -> bool {
        self.lines[0].starts_with("$ ")
    }

    /// Each command, with the output shown for it.
    pub(super) fn commands(&self) -> Vec<(String, Vec<&str>)> {
        let mut commands: Vec<(String, Vec<&str>)> = Vec::new();
        for line in self.lines.iter().filter(|line| !line.trim().is_empty()) {
            match (commands.last_mut(), line.strip_prefix("$ ")) {
                (Some((last, _)), _) if last.ends_with('\\') => *last += &format!("\n{line}"),
                (_, Some(command)) => commands.push((command.to_owned(), Vec::new())),
                (Some((_, output)), None) if self.is_transcript() => output.push(line),
                _ => commands.push((line.clone(), Vec::new())),
            }
        }
        commands
    }
}

/// A command's name, after any variables that it sets.
pub(super) fn program(command: &str) -> &str {
    let sets = |word: &&str| word.contains('=') && word.starts_with(char::is_uppercase);
    let mut words = command.split_whitespace();
    words.find(|word| !sets(word)).unwrap_or_default()
}

pub(super) fn find(page: &str) -> Vec<Block> {
    let indent = |line: &str| line.len() - line.trim_start().len();
    let mut lines = page.lines().enumerate().peekable();
    let (mut found, mut block, mut after_gap) = (Vec::new(), Block::default(), true);
    while let Some((number, line)) = lines.next() {
        let (text, depth) = (line.trim(), indent(line));
        let dedent = |line: &str| line.get(depth..).unwrap_or_default().to_owned();
        let may_begin = std::mem::replace(&mut after_gap, true);
        if text.is_empty() {
            continue;
        }
        if let Some(comment) = text.strip_prefix("<!--") {
            block.obey(comment.trim_end_matches("-->").trim());
            continue;
        }
        let mut holds_commands = false;
        if let Some(language) = text.strip_prefix("```") {
            let inside = lines.by_ref().take_while(|(_, line)| line.trim() != "```");
            block.lines = inside.map(|(_, line)| dedent(line)).collect();
            holds_commands = ["sh", "bash", "console"].contains(&language);
        } else if depth >= 4 && may_begin {
            block.lines.push(dedent(line));
            let belongs = |(_, line): &(_, &str)| line.trim().is_empty() || indent(line) >= depth;
            while let Some((_, line)) = lines.next_if(belongs) {
                block.lines.push(dedent(line));
            }
            holds_commands = COMMANDS.split(' ').any(|name| name == program(text));
        } else {
            after_gap = false;
        }
        block.line = number + 1;
        let finished = std::mem::take(&mut block);
        found.extend((holds_commands || finished.file.is_some()).then_some(finished));
    }
    found
}

#[test]
fn blocks_of_commands_are_told_from_the_rest() {
    let page = "Text\n    prun in a paragraph\n\n    prun: a message\n\n<!-- status 3 -->\n\n    \
        A=1 prun x \\\n      y\n\n    prun z\n```toml\nprun = 1\n```\n<!-- not run: why -->\nText\n\
        ```console\n$ prun\nsaid\n```\n";
    let blocks = find(page);
    let marks: Vec<_> = blocks
        .iter()
        .map(|b| (b.line, b.status, b.not_run))
        .collect();
    assert_eq!(marks, [(8, Some(3), false), (17, None, false)]);
    let plain = |command: &str| (command.to_owned(), vec![]);
    assert_eq!(
        blocks[0].commands(),
        [plain("A=1 prun x \\\n  y"), plain("prun z")]
    );
    assert_eq!(blocks[1].commands(), [("prun".to_owned(), vec!["said"])]);
}
