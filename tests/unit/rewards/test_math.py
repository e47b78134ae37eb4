"""The `math` reward, rule by rule. A case is a completion, an answer and the score."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from math_verify import parse
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rollout_service import rewards
from rollout_service.rewards.answers import algebra
from tests.support.stage import Stage

ANALYSIS = "<|channel|>analysis<|message|>"
FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"
TIMES = "\u00d7"
MINUS = "\u2212"


def cases(*rows):
    return pytest.mark.parametrize(("completion", "answer", "score"), rows)


def boxed(*rows):
    return cases(*((rf"\boxed{{{given}}}", answer, score) for given, answer, score in rows))


@cases(
    ("<think>Try 5. No. Try 8", "8", 0),
    (r"[THINK]It is \boxed{8}", "8", 0),
    ("[THINK]5?[/THINK]8", "8", 1),
    (r"<think>\boxed{3}</think> \boxed{4}", "3", 0),
    (r"\boxed{3}</think> \boxed{4}", "4", 1),
    (r"<think>Hm.</think>\boxed{8}<think>Is it 8", "8", 0),
    ("<think><answer>8</answer></think>I give up.", "8", 0),
    (rf"{ANALYSIS}\boxed{{8}}", "8", 0),
    (rf"{ANALYSIS}\boxed{{5}}{FINAL}8<|return|>", "8", 1),
    ("<|channel>thought\nIt is 8", "8", 0),
    ("", "18", 0),
)
def test_only_what_follows_the_reasoning_counts(completion, answer, score):
    result = rewards.math(completion=completion, answer=answer)
    assert (type(result), result) == (float, score)


@cases(
    (r"I guess \boxed{3}. No wait, that is off, it is \boxed{4}.", "4", 1),
    (r"I guess \boxed{3}. No wait, that is off, it is \boxed{4}.", "3", 0),
    (r"\boxed{3}, or rather \boxed{4}", "4", 1),
    (r"One side is \boxed{3}, so the area is \boxed{9}.", "9", 1),
    (r"\boxed{3}. Wait, the answer is 4.", "4", 1),
    ("The answer is 3. No wait, it is 4.", "4", 1),
    ("Answer:\n1. Add 3 and 4.\n2. That makes 7.", "7", 1),
    ("The answer is 5, I think!", "5", 1),
    (r"\boxed{3}. No other answer is possible, of the 4.", "3", 1),
    (r"\boxed{3}. No wait, \boxed{4", "3", 0),
    (r"\boxed{4", "4", 0),
    (r"It is \boxed{4}, in a \boxed{} as asked.", "4", 1),
    (r"Thus \boxed{0.5}, of 7 tried.", r"\frac{1}{2}", 1),
    ("So 48+24 = 72.\n#### 72", "She sold 48/2 = 24, then 72.\n#### 72", 1),
    ("#### 24", "She sold 48/2 = 24, then 72.\n#### 72", 0),
    ("#### 1,234\nI checked it 3 times.", "1234", 1),
    ("#### Step 1\nAdd them.\n#### Step 2\nThe answer is 9.", "9", 1),
    ("So \\boxed{5}.\n\n#### Step 2", "5", 1),
    ("It is 18", 18, 1),
    ("After she ate 5, 18 were left.", "18", 1),
    ("The answer is 3 + 4 = 7 apples, on 2 trees.", "7", 1),
    ("She pays $5 and keeps $1,018.50.", "1018.5", 1),
    (r"She keeps \(1,018.50\).", "1018.5", 1),
    (r"We get $x^2 + 1$.", "1 + x^2", 1),
    ("The answer is -3.5, as 2 checks show.", "The answer is $-7/2$.", 1),
    (r"\boxed{12}. Note: if they were distinct instead, the answer would be 24.", "12", 1),
    (r"\boxed{12}. A common mistake is to say the answer is 9.", "12", 1),
    ("The answer is 18. This answer is reasonable.", "18", 1),
    ("So she earns 18 dollars. The answer is correct.", "18", 1),
    ("Answer: 18\nThis answer is based on 9 eggs.", "18", 1),
    ("Answer:\nJanet gets 16 eggs a day. So she makes 18 dollars.", "18", 1),
    ("Answer: she makes 18 dollars in 2 days.", "18", 1),
    (r"Since $a=\boxed{3}$, the answer is $\boxed{7}$.", "7", 1),
    (r"$x=\boxed{3}$, $y=\boxed{4}$, sum $=\boxed{7}$", "7", 1),
    (r"\boxed{3}. Hmm, I also forgot the zero case. The final answer is \boxed{4}.", "4", 1),
    (r"I first got \boxed{3}, after fixing the sign it is \boxed{4}.", "4", 1),
    ("所以答案是 $8$。", "8", 1),
    ("所以一共有8个苹果。", "8", 1),
    ("Ответ: 8", "8", 1),
    ("답은 8 입니다", "8", 1),
    ("答案是 3 或 8", "8", 0),
    ("<answer>8</answer>", "8", 1),
    (r"So $\boxed 9$.", "9", 1),
    ("x + 1</answer>", "1 + x", 1),
    ("In <answer> tags, then: <answer>8</answer>", "8", 1),
    ("<answer>8</answer> after 3 tries", "3", 0),
    ("<answer>\n2\\sqrt{2}\n</answer>", r"\sqrt{8}", 1),
    (r"<answer>So it is $\boxed{8}$, of 9.</answer>", "8", 1),
    ("<answer>There are 8 apples.</answer>", "8", 1),
    ("<answer>3</answer> No wait. <answer>4</answer>", "4", 1),
)
def test_the_last_answer_is_the_answer(completion, answer, score):
    assert rewards.math(completion, answer) == score


@pytest.mark.parametrize("mark", [r"$\boxed{n \lambda^3 \ll 1}$", r"\[ \boxed{5} \]", r"$\boxed{B}$"])
@pytest.mark.parametrize(
    "closing",
    [
        ", as we saw.\n\n**Answer: @**",
        "\nANSWER: @",
        ".\n\n**Answer:**\n$@$",
        ".\n\n### Final Answer\n@",
        ". The correct answer is (@).",
        ", so the answer is @, as 2 checks show.",
        " Answer: @",
        ".\n#### @",
        ".\nAnswer: We pick @ here.",
        ". Since that holds, the answer is @.",
        ".\nFinal Answer: The smallest such $k$ is @. I hope it is correct.",
    ],
)
def test_a_closing_statement_replaces_a_box_on_the_way(mark, closing):
    for right, wrong in [("C", "B"), ("17", "5")]:
        completion = f"We need {mark}{closing.replace('@', right)}"
        assert [rewards.math(completion, answer) for answer in (right, wrong)] == [1, 0], completion


@cases(
    ("\\boxed{18}\n\n**Answer:** In 2 days she makes 18 dollars.", "18", 1),
    ("The answer is \\boxed{12}.\nAnswer: C", "12", 1),
    ("The answer is \\boxed{12}.\nAnswer: C", "C", 1),
    ("The answer is \\boxed{x = 3}.\nAnswer: 3", "3", 1),
    (r"\boxed{2x + 1}. The answer is 2x + 1 since it is odd.", "2x+1", 1),
    (r"\boxed{2\sqrt{3}}. So the answer is approximately 3.46.", r"\sqrt{12}", 1),
    (r"\boxed{12}. Check: for a pair, the answer is 2.", "12", 1),
    (r"\boxed{12}. If they are distinct or odd, the answer is 24.", "12", 1),
    (r"\boxed{12}. Alternatively, 24 / 3 gives the width.", "12", 1),
    (r"$\boxed{90}$ minutes, or 1.5 hours.", "90", 1),
    (r"The answer is 1.5 hours, or $\boxed{90}$ minutes.", "90", 1),
    (r"$\boxed{\frac{2}{3}}$ or 67%.", "2/3", 1),
    (r"\boxed{0.25} or 25%", "1/4", 1),
    (r"\boxed{\frac{1}{3}} or 0.75", "1/3", 0),
    ("The answer is 3. The final answer is 4.", "4", 1),
    ("\\boxed{18}\nFinal Answer: She has 18 eggs, and the price is $2.", "18", 1),
    ("\\boxed{(1, 2)}\nFinal Answer: $x$ is 1 and $y$ is 2.", "(1, 2)", 1),
    ("\\boxed{5}\n\nAnswer check: 2 * 5 = 10.", "5", 1),
    (r"So 2x = 6, or x = \boxed{3}.", "3", 1),
    (r"The chance is 1 in 6, or \boxed{\frac{1}{6}}.", "1/6", 1),
    (r"The share is 0.2, or $\boxed{20}$\%.", "20", 1),
    (r"It is 150 cents, or \$\boxed{1.50}.", "1.5", 1),
    (r"<answer>\boxed{1/3} or 0.33</answer>", "1/3", 1),
    (r"\boxed{1/3} or 0.33 or 7", "1/3", 0),
    ("\\boxed{\\text{No}}\nAnswer: No, since 3 fails.", "No", 1),
    ("We need \\boxed{x = 2}.\nAnswer: Yes", "yes", 1),
    ("\\boxed{3}\nAnswer: none", "3", 0),
    (r"\boxed{3.14}. The answer is rounded to 2 decimal places.", "3.14", 1),
    (r"\boxed{17}. The answer is given modulo 1000.", "17", 1),
    (r"\boxed{17}. The answer is independent of $n$.", "17", 1),
    (r"\boxed{17}. The answer is positive.", "17", 1),
    (r"\boxed{17}. The answer is less than 20.", "17", 1),
    (r"\boxed{17}. The answer is not 16.", "17", 1),
    (r"\boxed{17}. Wait, the answer is not 17.", "17", 0),
    (r"\boxed{\sqrt{2}}. The answer is $\approx 1.41$.", r"\sqrt{2}", 1),
    (r"\boxed{17}. Final answer: seventeen", "17", 1),
    (r"\boxed{17}. The answer is therefore actually 18.", "18", 1),
    (r"\boxed{x = 2}. So the answer is yes.", "yes", 1),
)
def test_a_remark_or_a_restatement_leaves_the_answer_standing(completion, answer, score):
    assert rewards.math(completion, answer) == score


@pytest.mark.parametrize("opening", ["Final Answer: ", "**Answer:** ", "We tried 9 values. "])
@pytest.mark.parametrize(
    "sentence",
    [
        "The smallest such $k$ is 17.",
        r"The smallest such \(k\) is \(17\).",
        "The value of $a + 2b$ is $17$.",
        "$f(2)$ equals 17.",
        r"The measure of $\angle ABC$ is 17 degrees.",
        "The largest number of points that could be in the domain of the function $f(x)$ is 17.",
        "The remainder when 117 is divided by 20 is 17.",
        "When $x$ is 2, the sum is 17.",
        "The $x$ for which $f(x) = 2$ is 17.",
        "The value of $x + y$ comes to 17.",
        "The sum of the first 2 terms for this series is 17.",
        "The smallest such $k$ is\n$$17$$",
        "There are 17 such $k$.",
        "For such $k$ we have 17 ways.",
    ],
)
def test_a_sentence_answers_with_its_value_and_not_its_subject(opening, sentence):
    assert [rewards.math(opening + sentence, answer) for answer in ("17", "k", "2")] == [1, 0, 0]


@cases(
    ("Answer: The minimum is 5 when $x$ is 2.", "5", 1),
    ("Answer: She makes 18 dollars, since an egg is $2.", "18", 1),
    ("Final Answer: The sum of the 2 roots is $k$.", "k", 1),
    ("The answer is $n$, for 2 reasons.", "n", 1),
    ("The answer is $n$ or $m$.", "n", 0),
    ("Final Answer: The smallest such $k$ is not 17.", "17", 0),
    ("Answer: B is correct.", "B", 1),
)
def test_a_variable_may_be_the_answer_and_a_condition_is_not(completion, answer, score):
    assert rewards.math(completion, answer) == score


@cases(
    ("She has 9 eggs. That makes 18 dollars, of which she", "18", 0),
    ("She has 9 eggs. That makes \\boxed{18} dollars. To check, we", "18", 1),
    ("She has 9 eggs. The answer is 18. To check, we", "18", 1),
    (" 18\n\nWhat", "18", 1),
)
def test_working_that_was_cut_off_has_no_last_value(completion, answer, score):
    assert rewards.math(completion, answer, finish_reason="length") == score
    assert rewards.math(completion, answer) == 1


@pytest.mark.parametrize(
    "completion",
    [
        r"\boxed{3} or \boxed{4}",
        r"$\boxed{3}$, $\boxed{4}$",
        "\\boxed{3}\n\\boxed{4}",
        r"It is \boxed{3}. Or maybe it is \boxed{4}.",
        r"\boxed{3} or 4.",
        r"\boxed{3, 4}",
        r"\boxed{3 4}",
        r"\boxed{3 \text{ or } 4 \text{ apples}}",
        "<answer>3</answer><answer>4</answer>",
        "<answer>3 or 4</answer>",
        r"<answer>3</answer> or \boxed{4}",
        "The answer is 3 or 4.",
        "It could be 3 apples or 4 apples.",
        "#### 3\n#### 4",
        "Answer: 3\nAnswer: 4",
        "Answer: 3\nAnswer: 4\nAnswer: 4",
        "The final answer is \\boxed{3}.\n\n**Answer: 4**",
        r"The answer is \boxed{3}. The answer is \boxed{4}.",
        "The answer is 3. Or maybe the answer is 4.",
        "The answer is 3. It could also be 4.",
        "The answer is 3, but it might be 4.",
        "It is 3, or it is 4.",
        "Final Answer: $k$ is 3 or $k$ is 4.",
        "Final Answer: The smallest such $k$ is 3 or 4.",
        "\\boxed{3}\nAnswer: 3 or 4",
        r"\boxed{3}. Alternatively, the answer is 4.",
        r"\boxed{3}. It might also be 4.",
        r"$\boxed{3}$ hours or 4 hours, depending on the reading",
        r"\boxed{3} (or possibly $4$)",
        r"\boxed{3} or 4.0",
        r"\boxed{3}, 4, or 5",
        r"It is 3 or \boxed{4}",
        r"The answer is 3 or \boxed{4}.",
        r"The answer is 3 apples or \boxed{4} apples.",
    ],
)
def test_listing_several_answers_earns_nothing(completion):
    assert [rewards.math(completion, answer) for answer in ("3", "4", "12", ["3", "4"])] == [0, 0, 0, 0]


@cases(
    (r"\boxed{3} and \boxed{4}", "4, 3", 1),
    (r"$x = \boxed{3}$ or $x = \boxed{4}$", r"\{3, 4\}", 1),
    (r"\boxed{(3, 4)}", "(3,4)", 1),
    (r"\boxed{(4, 3)}", "(3,4)", 0),
    (r"\boxed{\frac{1}{2}} or \boxed{0.5}", "1/2", 1),
    (r"\boxed{\frac{1}{3}}, or 0.33.", "1/3", 1),
    (r"\boxed{7}", ["6", "7"], 1),
)
def test_an_answer_may_have_several_parts_or_forms(completion, answer, score):
    assert rewards.math(completion, answer) == score


@boxed(
    (r"9.1 \times 10^{-31}", r"1.6 \times 10^{-19}", 0),
    (r"2.5 \times 10^{12}", "2.5e12", 1),
    ("1.6e-19", 1.6e-19, 1),
    ("0", 1e-30, 0),
    (f"1.6 {TIMES} 10⁻¹⁹", "1.6E-19", 1),
    (r"(1.6 \cdot 10^{-19}, 2)", "(1.6e-19, 2)", 1),
    ("[1e-20, 2]", "[1e-19, 2]", 0),
    ("q = 9.1e-31", "q = 1.6e-19", 0),
    ("2e-30 x", "3e-30 x", 0),
    (r"\frac{\pi}{10^{400}}", r"\frac{\pi}{10^{401}}", 0),
    ("100000000000000000001", 10**20, 0),
    ("2^{100} + 1", "2^{100}", 0),
    ("2500001", "2.5e6", 0),
    ("1234567.89", "1234567.88", 0),
    ("1067.53", "1067.5", 0),
    ("6.022141e23", "6.02214076e23", 1),
    ("0.333333", "1/3", 1),
    ("0.333", "1/3", 0),
    ("0.333334", "1/3", 0),
    (r"\frac{1}{3} \times 10^{-20}", "3.33333e-21", 1),
    (r"(-1.414214, 0.083333)", r"(-\sqrt{2}, \frac{1}{12})", 1),
    ("0.3", 0.1 + 0.2, 1),
    ("3.0000000000000003e+23", 3 * 10**23, 1),
    (r"0.1\overline{6}", "1/6", 1),
    (r"\frac{1}{3} \approx 0.33", "1/3", 1),
    ("8(2)", "16", 1),
    (r"\approx 3.14", "3.14", 1),
    (r"12^{\text{th}}", "12", 1),
    ("2**3", "8", 1),
    ("√8", r"2\sqrt{2}", 1),
    ("2{,}5", "2.5", 1),
    ("0.5+1.5i", r"\frac{1+3i}{2}", 1),
    ("3 1/4", "13/4", 1),
    (r"-3\tfrac14", "-3.25", 1),
    ("3¼", "3.25", 1),
    (r"1\,250", "1250", 1),
    ("1 250 000", r"1,\!250,\!000", 1),
    ("(1,250)", "(1, 250)", 1),
    (r"\sqrt{8}", r"2\sqrt{2}", 1),
    ("2(3e-5)", "6e - 10", 1),
)
def test_numbers_compare_by_relative_error(completion, answer, score):
    assert rewards.math(completion, answer) == score


@boxed(
    (r"5 \text{ million}", "5", 0),
    (r"\$2.5 \text{ billion}", "2.5e9", 1),
    ("5000000", "5 million", 1),
    (r"5 \text{ hundred thousand people}", "500000", 1),
    (r"3 \text{ dozen eggs}", "36", 1),
    (r"3 \text{ tenths}", "3", 0),
    ("5k", "5000", 1),
    ("Five", "5", 1),
    ("5", "five", 1),
    (r"\text{half a dozen}", "6", 1),
    (r"\text{about } 5", "5", 1),
    (r"\text{Answer: } 5", "5", 1),
    ("2 million 500 thousand", "2500000", 1),
    (r"2 \text{ and a half}", "2.5", 1),
    (r"5 \text{ at most}", "5", 0),
    (r"5 \text{ apples}", "5 pears", 0),
    ("4:15 p.m.", "4:30 p.m.", 0),
    ("4:30", "4:30 p.m.", 1),
    ("2k", "k + k", 1),
    ("2k+1", "2001", 0),
    ("2", "2mg", 0),
    (r"8\text{元}", "8", 1),
    (r"8 \text{ años}", "8", 1),
    (r"8\text{万元}", "8", 0),
    (r"8\text{万元}", "80000", 1),
    (r"\text{negative } 5", "-5", 1),
    (r"5 \text{ degrees below zero}", "5", 0),
    (r"5 \text{ or more}", "5", 0),
    (r"\text{at least } 5", "5", 0),
    (r"4:30 \text{ a.m.}", r"4:30 \text{ p.m.}", 0),
    ("4:30 PM", r"4:30 \text{ p.m.}", 1),
    ("16:30", "4:30 pm", 1),
    ("2:15", "4:30", 0),
    (r"25\%", "0.25", 1),
    (r"12.5 \text{ percent}", "12.5", 1),
    (r"0.5\%", "0.5", 0),
    (r"5 \text{ apples}", "5", 1),
    ("18 dollars", r"\$18", 1),
    (r"18 \text{ cents}", r"\$18", 0),
    (r"5 \text{ cm}", r"5 \text{ m}", 0),
    (r"5 \text{ square meters}", r"5 \mathrm{~m}^{2}", 1),
    (r"60 \text{ mph}", "60 miles per hour", 1),
    (r"25^\circ \text{F}", r"25^{\circ} \mathrm{C}", 0),
    ("90", r"90^\circ", 1),
    ("10t", "10", 0),
    (r"\frac{1}{2} m v^2", "1/2", 0),
    (r"20\%", r"20 \text{ days}", 0),
    ("listen", "silent", 0),
    (r"\text{Yes}", "yes", 1),
)
def test_a_word_that_changes_the_value_is_kept(completion, answer, score):
    assert rewards.math(completion, answer) == score


@cases(
    (r"$\boxed{5}$ million", "5", 0),
    (r"There are \(\boxed{7}\) dozen eggs.", "7", 1),
    (r"$\boxed{0.5}$\%", "0.5", 1),
    ("It is 5 million people.", "5", 0),
    ("#### 5 million", "5000000", 1),
    ("She won 5 third prizes", "5", 1),
    ("The answer is not 5.", "5", 0),
    ("We meet at 4:30 a.m.", "4:30 p.m.", 0),
    ("It is 5 meters long.", "5 cm", 0),
)
def test_so_is_one_outside_a_box(completion, answer, score):
    assert rewards.math(completion, answer) == score


@pytest.mark.parametrize(
    "dress",
    [
        r"\boxed{X}",
        r"\boxed{\textbf{(X)}\ 12}",
        r"\boxed{\text{X. a square}}",
        r"\boxed{\mathrm{Option\ X}}",
        "<answer>X) 12</answer>",
        "I think the answer is **(X)**, as B fails.",
        "Answer: X",
        "X",
    ],
)
def test_option_letters(dress):
    for letter in "ADEI":
        completion = dress.replace("X", letter)
        assert [rewards.math(completion, answer) for answer in (letter, rf"\text{{({letter})}}", "B")] == [1, 1, 0]


@cases(
    (r"\boxed{A \text{ or } B}", "A", 0),
    (r"\boxed{(A) 12, (B) 13}", "A", 0),
    (r"\boxed{A}, \boxed{B}", "B", 0),
    ("The answer is A or B.", "A", 0),
    (r"\boxed{A} or B", "A", 0),
    ("Answer: A\nAnswer: B", "B", 0),
    ("The answer is (A) or (B).", "B", 0),
    (r"\boxed{\textbf{(D)}\ 12}", "12", 1),
    (r"\boxed{(C) 12}", "(D) 12", 0),
    (r"\boxed{12}", "(D) 12", 1),
    (r"\boxed{12 (D)}", "D", 1),
    ("B) vitamin C", "B", 1),
    (r"\boxed{(a)^2}", "A", 0),
    (r"\boxed{A -1}", "A", 0),
)
def test_one_option_is_chosen(completion, answer, score):
    assert rewards.math(completion, answer) == score


def notations_of(value):
    mantissa, exponent = f"{value:e}".split("e")
    numerator, denominator = value.as_integer_ratio()
    whole, remainder = divmod(abs(numerator), denominator)
    return [
        f"{value:f}",
        f"{value:e}",
        f"{value:E}",
        rf"{mantissa} \times 10^{{{int(exponent)}}}",
        rf"{mantissa}\cdot10^{{{int(exponent)}}}",
        f"{mantissa} {TIMES} 10^{int(exponent)}".replace("-", MINUS),
        *(f"{value:,f}".replace(",", separator) for separator in (",", "{,}", r"\,", r",\!", " ")),
        f"{numerator}/{denominator}",
        rf"\dfrac{{{numerator}}}{{{denominator}}}",
        f"{'-' if value < 0 else ''}{whole} {remainder}/{denominator}",
        rf"{value.scaleb(2):f}\%",
        rf"{value.scaleb(-6):f} \text{{ million}}",
    ]


def test_a_value_scores_1_in_any_two_notations_and_0_once_changed():
    draw = random.Random(0)
    for _ in range(100):
        digits = draw.choice([-1, 1]) * draw.randrange(2, 10 ** draw.randint(1, 5))
        power = draw.randint(-35, 25)
        value = Decimal(digits).scaleb(power)
        changed = draw.choice([-value, value * 10, value / 1000, Decimal(digits + 1).scaleb(power)])
        answer = draw.choice([*notations_of(value), float(value)])
        form = draw.choice([r"\boxed{@}", "<answer>@</answer>", "#### @", "So the answer is $@$."])
        same, other = (form.replace("@", draw.choice(notations_of(each))) for each in (value, changed))
        assert (rewards.math(same, answer), rewards.math(other, answer)) == (1, 0), (same, other, answer)


@pytest.mark.parametrize(
    "piece",
    ["1", "1+", " ", r"\(", r"\boxed{", r"\boxed{1} ", "<answer>", "#### ", "answer is ", "answer is 1 ", "1 or "],
)
def test_a_long_completion_is_scored(piece):
    assert rewards.math("So " + piece * (130_000 // len(piece)) + "x", "7") == 0


@pytest.mark.parametrize(
    "completion", [r"It is \boxed{3} or " + "s=" * 27 + "x 4", "We have $" + "_a" * 100 + "+$ here"]
)
def test_no_pattern_backtracks_without_end(completion):
    assert rewards.math(completion, "7") == 0


def test_an_expression_that_takes_too_long_is_wrong(monkeypatch):
    assert rewards.math("x + 1", "1 + x") == 1  # so that no import is interrupted
    monkeypatch.setattr(algebra, "CPU_SECONDS", 0.5)
    assert rewards.math(r"\boxed{9^{9^{9^9}}}", "7") == 0


def test_a_process_that_is_held_up_scores_the_same(monkeypatch):
    def held_up(*arguments, **options):
        time.sleep(0.6)
        return parse(*arguments, **options)

    assert rewards.math("x + 1", "1 + x") == 1
    monkeypatch.setattr(algebra, "CPU_SECONDS", 0.5)
    monkeypatch.setattr(algebra, "parse", held_up)
    assert rewards.math("6 + 77", "83") == 1


def test_it_can_be_called_from_a_thread():
    assert ThreadPoolExecutor().submit(rewards.math, "24690/2", "12345").result() == 1


def save_model(folder, header, *, added=(), special=()):
    """Only a tokenizer of bytes, and a template that begins the model's turn with `header`."""
    tokens = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokens.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokens.decoder = decoders.ByteLevel()
    tokens.add_special_tokens(["<|im_end|>", *special])
    tokens.add_tokens(list(added))
    tokens.save(str(folder / "tokenizer.json"))
    template = "{{ messages[0].content }}<|im_end|>assistant\n" + header
    named = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(named))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": tokens.get_vocab_size()}))
    return folder


async def score_in_a_worker(model, said, *, prompt="Go.", prefix=None):
    stage = Stage(model, model, lambda *_: said, prompts=[{"path": "p.jsonl", "assistant_prefix": prefix}])
    await stage.play(prompt)
    return rewards.math(stage.episode.tagged or stage.episode.completion, "8")


@pytest.mark.parametrize("tags", ["added", "special", "plain"])
@pytest.mark.parametrize(("header", "prefix"), [("<think>\n", None), ("<think>\n", "Well, "), ("", "So <think>Well, ")])
async def test_a_worker_tells_that_the_prompt_opened_the_reasoning(tmp_path, tags, header, prefix):
    model = save_model(tmp_path, header, **{} if tags == "plain" else {tags: ["<think>", "</think>"]})
    assert await score_in_a_worker(model, "Try 5. No. Try 8", prefix=prefix) == 0
    assert await score_in_a_worker(model, "Try 5. No.</think>8", prefix=prefix) == 1


@pytest.mark.parametrize(("header", "prefix"), [("", None), ("<think></think>", None), ("<think>", "</think>")])
async def test_a_prompt_may_also_close_the_reasoning_or_only_speak_of_it(tmp_path, header, prefix):
    model = save_model(tmp_path, header, added=["<think>", "</think>"])
    assert await score_in_a_worker(model, "It is 8", prompt="Assistant: <think>", prefix=prefix) == 1


async def test_a_worker_keeps_channels_that_are_special_tokens(tmp_path):
    model = save_model(tmp_path, "", special=["<|channel|>", "<|message|>", "<|end|>", "<|start|>"])
    assert await score_in_a_worker(model, f"{ANALYSIS}Try 8") == 0
    assert await score_in_a_worker(model, "Try 8", prefix=ANALYSIS) == 0
    assert await score_in_a_worker(model, rf"{ANALYSIS}\boxed{{5}}{FINAL}8") == 1
