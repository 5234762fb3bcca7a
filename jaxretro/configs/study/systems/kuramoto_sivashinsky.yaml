augment: symmetries
