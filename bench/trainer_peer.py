"""Fine-tunes with transformers' Trainer, as a careful user would, and prints the last epoch's scores as JSON.

`finetune.py` runs it. It pads each batch to its longest text, uses fused AdamW, and saves the model once.
"""

import argparse
import csv
import json
from pathlib import Path

from turns import share_our_allocator


def lines(path, encoding="utf-8-sig"):
    return Path(path).read_text(encoding).splitlines()


def read_trec(path):
    return [((line[2:],), line[0]) for line in lines(path, "latin-1")]


def read_glue(path, *columns):
    rows = csv.DictReader(lines(path), delimiter="\t", quoting=csv.QUOTE_NONE)
    return [(tuple(row[column] for column in columns[:-1]), row[columns[-1]]) for row in rows]


def read_conll(path):
    sentences = "\n".join(line.strip() for line in lines(path)).split("\n\n")
    pairs = [[line.split("\t") for line in sentence.split("\n") if line] for sentence in sentences]
    return [(([word for word, _ in own],), [tag for _, tag in own]) for own in pairs if own]


READERS = {
    "trec": read_trec,
    "mrpc": lambda path: read_glue(path, "#1 String", "#2 String", "Quality"),
    "sts-b": lambda path: read_glue(path, "sentence1", "sentence2", "score"),
    "wnut-17": read_conll,
    "reviews": lambda path: read_glue(path, "text_a", "label"),
}


def features(task, tokenizer, examples, names, length):
    texts = [list(column) for column in zip(*(texts for texts, _ in examples), strict=True)]
    encoded = tokenizer(*texts, truncation=True, max_length=length, is_split_into_words=task == "wnut-17")
    for row, (_, label) in enumerate(examples):
        if task == "wnut-17":
            words = encoded.word_ids(row)
            firsts = [word if word != before else None for before, word in zip([None, *words], words, strict=False)]
            label = [-100 if word is None else names.index(label[word]) for word in firsts]
        else:
            label = float(label) if task == "sts-b" else names.index(label)
        yield {key: values[row] for key, values in encoded.items()} | {"labels": label}


def scores(task, names, outputs, labels):
    if task == "sts-b":
        import scipy.stats

        return {"pearson": float(scipy.stats.pearsonr(outputs[:, 0], labels).statistic)}
    if task != "wnut-17":
        return {"accuracy": float((outputs.argmax(-1) == labels).mean())}
    import seqeval.metrics

    gold, found = (
        [[names[index] for index in row[kept != -100]] for row, kept in zip(side, labels, strict=True)]
        for side in (labels, outputs.argmax(-1))
    )
    return {"f1": float(seqeval.metrics.f1_score(gold, found))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", type=json.loads)
    case = argparse.Namespace(**parser.parse_args().settings)
    share_our_allocator()
    import torch
    import transformers

    transformers.set_seed(case.seed)
    tagging = case.task == "wnut-17"
    train, held_out = READERS[case.task](case.train), READERS[case.task](case.eval)
    names = sorted({name for _, label in train for name in (label if tagging else [label])})
    tokenizer = transformers.AutoTokenizer.from_pretrained(case.model)
    kind = transformers.AutoModelForTokenClassification if tagging else transformers.AutoModelForSequenceClassification
    collator = transformers.DataCollatorForTokenClassification if tagging else transformers.DataCollatorWithPadding
    trainer = transformers.Trainer(
        kind.from_pretrained(case.model, num_labels=1 if case.task == "sts-b" else len(names)),
        transformers.TrainingArguments(
            case.out,
            seed=case.seed,
            num_train_epochs=case.epochs,
            per_device_train_batch_size=case.batch_size,
            per_device_eval_batch_size=64,
            learning_rate=case.lr,
            warmup_steps=0.1,
            weight_decay=0.01,
            adam_epsilon=1e-6,
            optim="adamw_torch_fused",
            bf16=case.precision == "bfloat16",
            use_cpu=not torch.cuda.is_available(),
            train_sampling_strategy="group_by_length" if case.grouped else "random",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        ),
        data_collator=collator(tokenizer),
        train_dataset=list(features(case.task, tokenizer, train, names, case.seq_len)),
        eval_dataset=list(features(case.task, tokenizer, held_out, names, case.seq_len)),
        compute_metrics=lambda result: scores(case.task, names, *result),
    )
    trainer.train()
    trainer.save_model()
    print(json.dumps({key.removeprefix("eval_"): value for key, value in trainer.evaluate().items()}))


if __name__ == "__main__":
    main()
