//! Tables of text whose columns line up.

/// Writes each row as a line that starts with `indent`.
pub(crate) fn align_columns<const N: usize>(
    indent: &str,
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    align_numbers(indent, rows, &[])
}

/// Does the same, but aligns the columns with the indexes in `numbers` on the right.
pub(crate) fn align_numbers<const N: usize>(
    indent: &str,
    rows: impl IntoIterator<Item = [String; N]>,
    numbers: &[usize],
) -> String {
    let rows: Vec<_> = rows.into_iter().collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        let cells = rows.iter().map(|row| row[column].chars().count());
        cells.max().unwrap_or(0)
    });
    let mut text = String::new();
    for row in &rows {
        let mut line = indent.to_owned();
        for (column, (cell, width)) in row.iter().zip(widths).enumerate() {
            // `format!` cannot pad here, since it takes no width above 65,535.
            let padding = " ".repeat(width - cell.chars().count());
            match numbers.contains(&column) {
                true => line.extend([&padding, cell, "  "]),
                false => line.extend([cell, &padding, "  "]),
            }
        }
        text += line.trim_end();
        text.push('\n');
    }
    text
}
