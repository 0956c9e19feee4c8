"""The plain batched PyTorch and NumPyro programs that launch/gpu_check.py times beside kshot_jax."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import torch
import transformers
from PIL import Image
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIGLIP = "google/siglip2-base-patch16-224"
DINOV2 = "facebook/dinov2-small"


def _gather_inputs(table, indices):
    """Gather rows of `table` on the device, with a constant feature for the bias."""
    return nn.functional.pad(torch.as_tensor(table, device=DEVICE), (0, 1), value=1.0)[torch.as_tensor(indices).long()]


def fit_softmax(table, support, labels, query, variance, step_count):
    """Fit every task's MAP softmax by L-BFGS on the summed loss; return the query probabilities, or the weights."""
    x = _gather_inputs(table, support)
    y = torch.as_tensor(labels, device=DEVICE).expand(len(x), -1)
    weights = torch.zeros(len(x), int(labels.max()) + 1, x.shape[-1], device=DEVICE, requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=step_count, history_size=10, line_search_fn="strong_wolfe")

    def compute_loss():
        optimizer.zero_grad()
        nll = nn.functional.cross_entropy(weights @ x.mT, y, reduction="none")
        # In float32, a sum over all tasks is too coarse for the line search.
        loss = nll.sum(dtype=torch.float64) + weights.square().sum(dtype=torch.float64) / (2 * variance)
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    result = weights if query is None else (_gather_inputs(table, query) @ weights.mT).softmax(dim=-1)
    return result.detach().cpu().numpy()


def make_sampler(labels, variance, method):
    """Build NumPyro's NUTS in weight space, with vectorized chains, mapped over episodes."""

    def model(x):
        prior = numpyro.distributions.Normal(jnp.zeros((labels.max() + 1, x.shape[-1] + 1)), variance**0.5)
        weights = numpyro.sample("weights", prior)
        numpyro.sample(
            "y", numpyro.distributions.Categorical(logits=x @ weights[:, :-1].T + weights[:, -1]), obs=labels
        )

    def predict(key, x, query):
        mcmc = numpyro.infer.MCMC(
            numpyro.infer.NUTS(model),
            num_warmup=method.warmup,
            num_samples=method.draws // method.chains,
            num_chains=method.chains,
            chain_method="vectorized",
            progress_bar=False,
        )
        mcmc.run(key, x)
        weights = mcmc.get_samples()["weights"]
        return jax.nn.softmax(query @ weights[..., :-1].mT + weights[:, None, :, -1]).mean(axis=0)

    compiled = jax.jit(jax.vmap(predict))
    return lambda x, query: np.asarray(compiled(jax.random.split(jax.random.key(0), len(x)), x, query))


def _build_network(architecture, recipe, class_count):
    layers = []
    input_width = 3
    for block in architecture.blocks:
        for index, width in enumerate(block):
            layers.append(nn.Conv2d(input_width, width, 3, padding=1, bias=False))
            if index == len(block) - 1:
                layers.append(nn.MaxPool2d(2))
            layers += [nn.BatchNorm2d(width), nn.ELU(inplace=True)]
            input_width = width
    layers.append(nn.Flatten())
    input_width *= 4
    for width in architecture.dense_widths:
        layers += [nn.Dropout(recipe.dropout_rate), nn.Linear(input_width, width), nn.ELU()]
        input_width = width
    return nn.Sequential(*layers, nn.Linear(input_width, class_count)).to(DEVICE, memory_format=torch.channels_last)


def train_network(data, architecture, recipe):
    """Train in bfloat16 and channels-last with fused AdamW, with the data and its augmentation on the device."""
    torch.backends.cudnn.benchmark = True
    network = _build_network(architecture, recipe, len(data.class_names))
    optimizer = torch.optim.AdamW(network.parameters(), recipe.learning_rate, fused=True)
    pixels = (torch.as_tensor(data.x, device=DEVICE).permute(0, 3, 1, 2) - 127.5) / 64
    padded = nn.functional.pad(pixels, (recipe.shift,) * 4, "reflect").permute(0, 2, 3, 1)
    labels = torch.as_tensor(data.y, device=DEVICE)
    for _ in range(int(recipe.epochs)):
        # The whole epoch's augmentation is drawn at once, so that a step launches one gather for it.
        offsets = torch.randint(2 * recipe.shift + 1, (2, len(labels), 1), device=DEVICE)
        rows, columns = offsets + torch.arange(32, device=DEVICE)
        columns = torch.where(torch.rand(len(labels), 1, device=DEVICE) < 0.5, columns.flip(1), columns)
        parts = (torch.randperm(len(labels), device=DEVICE), rows[:, :, None], columns[:, None])
        for batch, row, column in zip(*(part.split(recipe.batch_size) for part in parts), strict=True):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
                logits = network(padded[batch[:, None, None], row, column].permute(0, 3, 1, 2))
                loss = nn.functional.cross_entropy(logits, labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return loss.item()


def write_checkpoints(small):
    """Write the default backbone's checkpoints to the working directory, with random weights of the real shapes."""
    torch.manual_seed(0)
    tiny = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
    siglip = transformers.SiglipConfig(text_config=tiny, vision_config=tiny if small else {})
    transformers.SiglipModel(siglip).save_pretrained(SIGLIP)
    transformers.SiglipImageProcessorPil(size={"height": 224, "width": 224}, resample=2).save_pretrained(SIGLIP)
    sizes = tiny if small else {"hidden_size": 384, "num_attention_heads": 6}
    transformers.Dinov2Model(transformers.Dinov2Config(image_size=518, **sizes)).save_pretrained(DINOV2)


class _Photos(torch.utils.data.Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return np.array(Image.open(self.paths[index]).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR))


def make_embedder(worker_count):
    """Build the default backbone's two towers from transformers, in bfloat16, behind a DataLoader."""
    siglip = transformers.SiglipModel.from_pretrained(SIGLIP).vision_model.to(DEVICE, torch.bfloat16)
    dinov2 = transformers.Dinov2Model.from_pretrained(DINOV2).to(DEVICE, torch.bfloat16)

    @torch.inference_mode()
    def embed(paths):
        features = []
        for pixels in torch.utils.data.DataLoader(_Photos(paths), 64, num_workers=worker_count, pin_memory=True):
            x = pixels.to(DEVICE, non_blocking=True).permute(0, 3, 1, 2) / 127.5 - 1
            resized = nn.functional.interpolate(x, 154, mode="bicubic", antialias=True)
            outputs = [siglip(x.bfloat16()).pooler_output, dinov2(resized.bfloat16()).pooler_output]
            features.append(torch.cat(outputs, dim=1))
        return torch.cat(features).float().cpu().numpy()

    return embed
