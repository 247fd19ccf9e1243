"""Tiny models of transformers, written to folders as that library writes them."""

import attrs
import torch

IDS = torch.tensor([[1, 5, 9, 2, 7], [3, 3, 8, 4, 6]])
_SMALL = dict(vocab_size=32, hidden_size=16, intermediate_size=24, num_hidden_layers=2)
_SMALL |= dict(num_attention_heads=2)
_LLAMA = _SMALL | dict(num_key_value_heads=1)
# transformers would choose the experts' kernel by facts that the simulated GPU does not have.
_EAGER = dict(experts_implementation="eager")


@attrs.frozen
class Family:
    """The class that is saved, its config, and the class and keywords with which it is loaded."""

    saved: str
    config: dict
    loaded: str = "AutoModelForCausalLM"
    keywords: dict = attrs.Factory(dict)

    @property
    def cls(self):
        import transformers

        return getattr(transformers, self.loaded)

    def build(self):
        import transformers

        kind = getattr(transformers, self.saved)
        torch.manual_seed(0)
        model = kind(kind.config_class(**self.config))
        with torch.no_grad():
            # Biases and norms would otherwise be right without being loaded.
            for parameter in model.parameters():
                parameter += 0.05 * torch.randn_like(parameter)
        return model.eval()

    def write(self, folder, **options):
        self.build().save_pretrained(folder, **options)
        return folder

    def output(self, call, device="cpu"):
        ids = IDS.to(device)
        return call(ids, labels=ids[:, 0] % 3 if "num_labels" in self.keywords else ids)


FAMILIES = {
    "llama": Family("LlamaForCausalLM", _LLAMA),
    "tied_llama": Family("LlamaForCausalLM", _LLAMA | dict(tie_word_embeddings=True)),
    # As on the Hub, it is saved without its head and the base model's prefix.
    "gpt2": Family(
        "GPT2Model",
        dict(vocab_size=32, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0),
    ),
    "t5": Family(
        "T5ForConditionalGeneration",
        dict(vocab_size=32, d_model=16, d_kv=8, d_ff=24, num_layers=1, decoder_start_token_id=0),
        "AutoModelForSeq2SeqLM",
    ),
    "mixtral": Family(
        "MixtralForCausalLM", _LLAMA | dict(num_local_experts=3) | _EAGER, keywords=_EAGER
    ),
    "bert": Family(
        "BertForMaskedLM", _SMALL, "AutoModelForSequenceClassification", dict(num_labels=3)
    ),
}
LLAMA = FAMILIES["llama"]


def tokenizer(words):
    """A tokenizer that knows these words."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    inner = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, words[0]))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=inner)
