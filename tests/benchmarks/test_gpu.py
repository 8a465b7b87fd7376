import runpy


def test_tiny_run_prints_a_row_for_each_config(project_root, monkeypatch, capsys):
    monkeypatch.syspath_prepend(project_root / "benchmarks")
    main = runpy.run_path(str(project_root / "benchmarks/gpu.py"))["main"]
    main(["--tiny", "--steps", "3", "--device", "cpu"])
    rows = [
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in capsys.readouterr().out.splitlines()
    ]
    training = [row for row in rows if row and row[0].endswith(".py")]
    assert [row[0] for row in training] == [
        "brinet_pascal.py",
        "wccn_2stage_voc.py",
        "wccn_3stage_voc.py",
    ]
    assert all(float(row[2]) > 0 and 0 <= int(row[4].rstrip("%")) <= 100 for row in training)
    assert rows[-1][0] == "1" and all(float(cell) > 0 for cell in rows[-1][1:])
