from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support import refusal, run

from fire_train.config.layers import split_arguments
from fire_train.config.recipes import eval_config, import_config, shipped_recipes, train_config
from fire_train.config.training import TrainConfig
from fire_train.runtime.out_folder import write_config


def config(*words):
    return train_config(split_arguments(list(words)))


@pytest.mark.parametrize("recipe", shipped_recipes())
@pytest.mark.parametrize("keys", [[], ["preset=demo"], ["preset=fast"], ["degradation.noise=0.02"]])
def test_a_runs_saved_settings_read_back_as_they_were(recipe, keys, tmp_path):
    """Or else the run could not be resumed."""
    saved = config(f"recipe={recipe}", *keys).plain()
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(saved))
    assert TrainConfig.check(saved).plain() == config(f"recipe={tmp_path / 'config.yaml'}").plain() == saved


def test_a_runs_own_file_takes_nothing_from_todays_preset(tmp_path):
    saved = config("recipe=restormer_gauss", "preset=demo", "objective=restoration").plain()
    older = {key: value for key, value in saved.items() if key not in ("objective", "stages", "augment")}
    write_config(tmp_path, "train", older)
    resumed = config(f"recipe={tmp_path / 'config.yaml'}")
    assert (resumed.objective, resumed.stages, resumed.augment.candidates) == ("restoration", [], 1)


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("restormer_gauss", ("restormer", 256, 8, 90_000, "all", (0.001, 0.1))),
        ("restormer_motion", ("restormer", 256, 8, 90_000, "all", (0.001, 0.1))),
        ("lama_random", ("big_lama", 128, 64, 300_000, "last4", (0, 0))),
    ],
)
def test_the_recipes_are_appendix_c(recipe, expected):
    c = config(f"recipe={recipe}")
    assert (c.init, c.patch_size, c.batch_size, c.steps, c.trainable, c.degradation.noise) == expected
    assert (c.optimizer, c.lr, c.schedule, c.data) == ("adam", 1e-4, "constant", ["div2k"])
    assert set(c.solvers) == {"gaussian_blur", "motion_blur", "sr4", "inpainting"}


def test_the_recipes_degradations():
    gaussian, diffraction = config("recipe=restormer_gauss").degradation.of
    assert (gaussian.sigma, diffraction.name) == ((0.001, 4), "diffraction_blur")
    motion = config("recipe=restormer_motion").degradation
    assert (motion.l, motion.sigma, motion.size) == (0.6, (1, 1), 31)
    assert config("recipe=lama_random").degradation.p == (0.1, 0.9)
    assert config("recipe=lama_random", "init=scratch").trainable == "all"


def test_a_list_with_keys_is_typed_as_in_a_recipe(capsys):
    stages = "stages=[{share: 0.3, objective: restoration}, {share: 0.2, calls: 2}]"
    phases = config("recipe=lama_random", "objective=solver", "steps=10", stages).phases()
    assert [(len(p.steps), p.objective, p.calls) for p in phases] == [
        (3, "restoration", 4),
        (2, "solver", 2),
        (5, "solver", 4),
    ]
    problems = eval_config(split_arguments(["images=.", "problem=[sr2, {name: denoise, noise: 0.2}]"])).problem
    assert [(problem.name, problem.noise) for problem in problems] == [("sr2", [0.01]), ("denoise", [0.2])]
    assert "Cannot read stages" in refusal(capsys, "recipe=lama_random", "stages=[{share: 0.3]")


def test_every_other_shipped_file_is_valid():
    given = {"images": ".", "problem.kernel": "k.mat"}
    assert all(eval_config({"recipe": name, **given}).rows() for name in shipped_recipes("eval"))
    assert all(import_config({"recipe": name, "out": "a"}).solvers for name in shipped_recipes("priors"))


@pytest.mark.parametrize(
    "name", ["My Photos", "shoot #2", "a=b", "a,b", "photos (1)", "données", "2024_01", "[raw] 1", "1e3", "no"]
)
def test_paths_survive_arguments_and_the_resolved_file(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run("recipe=lama_random", "preset=demo", f"data={name}", f"out={name}", "steps=7", "--dry-run")
    Path("config.yaml").write_text(capsys.readouterr().out)
    again = config("recipe=config.yaml")
    assert again == config("recipe=lama_random", "preset=demo", f"data={name}", f"out={name}", "steps=7")
    assert (again.data, again.out, again.steps) == ([str(tmp_path / name)], tmp_path / name, 7)


@given(st.text(st.characters(categories=["L", "N", "P", "S", "Zs"], exclude_characters="/"), min_size=1))
def test_any_folder_name_stays_itself(name):
    assert config("recipe=lama_random", f"data=/x/{name}y").data == [f"/x/{name}y"]


def test_lists_home_and_a_folder_that_looks_like_a_list(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    Path("[a,b]").mkdir()
    assert config("recipe=lama_random", "data=[a,b]").data == [str(tmp_path / "[a,b]")]
    assert config("recipe=lama_random", 'data=[~/x, "c,d",div2k]').data == [
        str(tmp_path / "home/x"),
        str(tmp_path / "c,d"),
        "div2k",
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_from_a_windows_editor(encoding, tmp_path):
    lines = [
        "recipe: lama_random",
        "lr: 3e-4",
        "steps: 90_000",
        "checkpoint_every: 2e3",
        "seed: 010",
        "data: /d/2024_01",
        "degradation.p: .5",
    ]
    (tmp_path / "r.yaml").write_bytes("\r\n".join(lines).encode(encoding))
    c = config(f"recipe={tmp_path / 'r.yaml'}")
    assert (c.lr, c.steps, c.checkpoint_every, c.seed, c.data, c.degradation.p) == (
        3e-4,
        90_000,
        2000,
        10,
        ["/d/2024_01"],
        (0.5, 0.5),
    )


def test_order_is_recipe_preset_arguments_and_a_copy_is_the_same_recipe(tmp_path, capsys):
    run("recipes", "restormer_motion")
    (tmp_path / "mine.yaml").write_text(capsys.readouterr().out)
    words = ("network.width=8", "preset=demo", "out=o")
    c = config(*words, f"recipe={tmp_path / 'mine.yaml'}")
    assert c == config(*words, "recipe=restormer_motion")
    assert (c.network.width, c.network.blocks, c.degradation.l) == (8, [1, 1, 1, 2], 0.6)


def test_solver_settings_stay_inside_what_is_trained():
    narrower = config("recipe=restormer_gauss", "degradation.sigma=[0.5,2]", "degradation.noise=[0.01,0.02]")
    assert narrower.solvers["gaussian_blur"].degradation.plain() == {
        "name": "gaussian_blur",
        "sigma": [0.5, 2],
        "noise": [0.01, 0.01],
    }
    other = config("recipe=restormer_gauss", "degradation.quality=30", "degradation=jpeg")
    assert (other.degradation.quality, other.degradation.noise) == ((30, 30), (0.001, 0.1))
    assert other.solvers["motion_blur"].degradation.plain() == {"name": "jpeg", "noise": [0.05, 0.05]}


@pytest.mark.parametrize("preset", [[], ["preset=demo"]])
@pytest.mark.parametrize("recipe", shipped_recipes())
def test_any_recipe_takes_another_degradation(recipe, preset):
    solvers = config(f"recipe={recipe}", *preset, "degradation=brush_mask").solvers
    named = config(f"recipe={recipe}", *preset).solvers
    assert {settings.degradation["name"] for settings in solvers.values()} == ({"brush_mask"} if named else set())


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("batchsize=4", "Did you mean batch_size?"),
        ("network.widht=4", "Did you mean network.width?"),
        ("degradation.sigm=4", "Did you mean degradation.sigma?"),
        ("degradation=motion", "Did you mean motion_blur?"),
        ("solvers.sr4.degradation.nois=0", "Did you mean solvers.sr4.degradation.noise?"),
        ("solvers.sr4.degradation.noise=much", "valid number"),
        ("degradation.kernel=psf.png", "belongs to degradation=kernels"),
        ("preset=dmo", "Did you mean demo?"),
        ("recipe=restormer", "Shipped: lama_random"),
        ("recipe=table2", "fire-train eval recipe=table2"),
        ("steps=1.5", "steps: expected a valid integer"),
        ("steps=0", "greater than or equal to 1"),
        ("steps=inf", "steps:"),
        ("lr=nan", "finite"),
        ("out=", "expected a path"),
        ("degradation.noise=25", "degradation.noise: expected less than or equal to 1"),
        ("degradation.noise=[0.1,0.01]", "0.1 is above 0.01"),
        ("degradation.size=30", "odd size"),
        ("network=lama", "cannot undo motion_blur"),
        ("network.heads=[5,5,5,5]", "must divide"),
        ("devices=9", "batch_size=8"),
        ("Photos", "Expected key=value"),
        ("--steps", "key=value"),
        ("a" + ".a" * 5000 + "=1", "nests deeper"),
    ],
)
def test_a_mistake_is_explained(word, said, capsys):
    assert said in refusal(capsys, "recipe=restormer_motion", word)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("stpes: 3", "Did you mean steps?"),
        ("steps: 3\nsteps: 4", "line 3 sets steps a second time"),
        ("steps: [", "line"),
        ("data: 'pipe:touch x'", "cannot run a command"),
        ("plugin: evil.py", "Unknown key plugin"),
        ("lr: !!python/object/apply:os.getcwd []", "Cannot read"),
        ("a: " + "[" * 5000, "deeper than 20"),
        ("a: &a [*a]", "expands"),
        ("a0: &a0 [1,1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n},*a{n},*a{n}]\n" for n in range(40)), "expands"),
        ("#" * 1_000_001, "larger than"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_explained(text, said, tmp_path, capsys):
    (tmp_path / "r.yaml").write_text(f"recipe: lama_random\n{text}")
    assert said in refusal(capsys, f"recipe={tmp_path / 'r.yaml'}")


def test_a_recipe_that_builds_on_itself(tmp_path, capsys):
    (tmp_path / "r.yaml").write_text("recipe: r.yaml")
    assert "builds on itself" in refusal(capsys, f"recipe={tmp_path / 'r.yaml'}")


def test_evaluation_keys_reach_lists(capsys):
    words = [
        "problem.noise=0.05",
        "problem=[sr4,motion_blur]",
        "problem.kernel=/k.npy",
        "prior=[/a,/b]",
        "prior.1.condition=true",
    ]
    run("eval", "images=x", *words, "solver.gamma=[0.2,0.8]", "--dry-run")
    resolved = yaml.safe_load(capsys.readouterr().out)
    assert [problem["noise"] for problem in resolved["problem"]] == [[0.05], [0.05]]
    assert [prior.get("condition") for prior in resolved["prior"]] == [None, True]
    assert [problem.get("kernel") for problem in resolved["problem"]] == [None, "/k.npy"]
    assert resolved["solver"] == [{"gamma": "[0.2,0.8]"}]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("prior=identity problem=gaussian_blur problem.kernel=k.npy", "belongs to problem=blur"),
        ("prior=identity solver.tau=1", "means nothing to fire"),
        ("prior=identity solver.lamda=1", "Did you mean solver.lam?"),
        ("prior=identity problem=deblur", "gaussian_blur"),
        ("problem=inpainting problem.mask=brush problem.p=0.3", "means nothing to another mask"),
        ("problem=sr2 problem.kernel=k.npy problem.resize=matlab", "which problem.kernel replaces"),
        ("problem=blur problem.angles=8", "belongs to problem=ct"),
        ("problem=ct problem.angels=8", "Did you mean problem.angles?"),
        ("problem=ct problem.angles=0", "problem.angles: expected greater than or equal to 1"),
        ("problem=blur problem.noise=[0.01,0.01]", "the same level twice"),
        ("problem=blur problem.physics=blur", "only Python can give a physics"),
        ("solver=[fire,tv] solver.1.lam=3", "solver.lam means nothing to tv"),
        ("solver=tv prior.degradation.noise=0.1", "applies no degradation"),
        ("prior=identity prior.condition=true", "the identity has no degradation"),
        ("prior.condition=true prior.degradation.condition=false", "contradict each other"),
        ("methods.a.solver.tau=1", "methods.a: solver.tau means nothing to fire"),
        ("methods.a.per_problem.sr4.tau=1", "methods.a: solver.tau means nothing to fire"),
        ("methods.a.per_problem.sr4.name=pnp", "not its name"),
        ("methods.a.per_problem.sr44.lam=1", "Did you mean sr4?"),
        ("methods.a.paper.sr44=20", "Did you mean sr4?"),
        ("border=big", "border: expected a number of pixels or scale_squared"),
        ("recipe=levin", "add problem.kernel=FILE"),
    ],
)
def test_an_evaluation_key_that_would_be_ignored_is_refused(words, said, capsys):
    assert said in refusal(capsys, "eval", "images=x", *words.split())


def test_a_solver_that_is_typed_beside_a_table_adds_its_row():
    rows = eval_config({"recipe": "table1", "images": ".", "solver": "pnp"}).rows()
    assert [row.solver.name for row in rows.values()] == ["drp", "fire", "dpir", "diffpir", "pnp"]


@pytest.mark.parametrize("recipe", ["table1", "table1_imnet"])
def test_table_1_says_where_its_iterations_differ_from_the_papers(recipe):
    table = eval_config({"recipe": recipe, "images": "."})
    assert table.methods["DRP"].solver.typed["stages"] == ["30", "5"]
    assert "20 iterations for DPIR and 30 for DRP. Here DPIR takes the 8" in table.paper_note
